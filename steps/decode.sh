#!/usr/bin/env bash
# Stage 7: tunes each decoding method on the dev set, then decodes the dev and test sets with it.
set -euo pipefail

cmd=run.py
cuda_cmd=
nj=2
help_message="Usage: steps/decode.sh [--cmd CMD] [--cuda-cmd CMD] [--nj N] EXP_DIR
--cuda-cmd is the launcher command for training. If it requests a GPU, the tuning and decoding jobs request one too."
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"
# shellcheck source=utils/gpus.sh
. "$(dirname "$0")/../utils/gpus.sh"

set_inference_gpu_options "$cuda_cmd"
launch_jobs ${gpu_options[@]+"${gpu_options[@]}"} "$experiment_directory/log/tune.log" \
  khumbu stage tune "$experiment_directory"
launch_jobs ${gpu_options[@]+"${gpu_options[@]}"} "JOB=1:$nj" "$experiment_directory/log/decode.JOB.log" \
  khumbu stage decode "$experiment_directory" JOB "$nj"
launch_jobs "$experiment_directory/log/decode.merge.log" khumbu stage merge-decode "$experiment_directory" "$nj"
