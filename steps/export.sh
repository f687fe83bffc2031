#!/usr/bin/env bash
# Stage 9: exports the model to ONNX for sherpa-onnx, then verifies and scores the export.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/export.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

launch_jobs "$experiment_directory/log/export.log" khumbu stage export "$experiment_directory"
