#!/usr/bin/env bash
# Stage 4: builds the language models and decoding graphs that the decoding methods require.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/lm.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

launch_jobs data/log/lm.log khumbu stage lm "$experiment_directory"
