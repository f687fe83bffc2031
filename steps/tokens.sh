#!/usr/bin/env bash
# Stage 3: trains the tokenizer on the training text.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/tokens.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

launch_jobs data/log/tokens.log khumbu stage tokens "$experiment_directory"
