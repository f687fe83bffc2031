#!/usr/bin/env bash
# Stage 6: averages the last checkpoints and writes the model directory.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/average.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"
# shellcheck source=utils/gpus.sh
. "$(dirname "$0")/../utils/gpus.sh"

set_inference_gpu_options "$cmd"
launch_jobs ${gpu_options[@]+"${gpu_options[@]}"} "$experiment_directory/log/average.log" \
  khumbu stage average "$experiment_directory"
