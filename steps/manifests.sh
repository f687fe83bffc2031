#!/usr/bin/env bash
# Stage 1: prepares Lhotse manifests for the corpus parts, then builds and validates the train, dev and test sets.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/manifests.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

run_in_foreground data/log/prepare.log \
  khumbu recipe data-script "$experiment_directory" prepare data/manifests.partial/scratch
launch_jobs data/log/manifests.log khumbu stage manifests "$experiment_directory"
