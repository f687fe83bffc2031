#!/usr/bin/env bash
# Stage 2: extracts fbank features, in shards of equal duration.
set -euo pipefail

cmd=run.py
nj=2
help_message="Usage: steps/features.sh [--cmd CMD] [--nj N] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

launch_jobs "JOB=1:$nj" data/log/features.JOB.log khumbu stage features "$experiment_directory" JOB "$nj"
launch_jobs data/log/features.merge.log khumbu stage merge-features "$experiment_directory" "$nj"
