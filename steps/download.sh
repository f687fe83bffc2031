#!/usr/bin/env bash
# Stage 0: downloads the corpus, or validates --corpus-dir. It runs locally, since compute nodes may be offline.
set -euo pipefail

help_message="Usage: steps/download.sh EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

mkdir -p download
run_with_signal_forwarding khumbu recipe data-script "$experiment_directory" download download
