#!/usr/bin/env bash
# Stage 5: trains the model, or resumes training from the latest checkpoint.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/train.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"
# shellcheck source=utils/gpus.sh
. "$(dirname "$0")/../utils/gpus.sh"

set_training_gpu_options
resource_options=(${gpu_options[@]+"${gpu_options[@]}"})
if [[ ${launcher##*/} == slurm.py ]]; then
  resource_options+=(--nodes "$node_count" --resumable true)
fi

launch_jobs ${resource_options[@]+"${resource_options[@]}"} "$experiment_directory/log/train.log" \
  khumbu stage train "$experiment_directory"
