#!/usr/bin/env bash
# Stage 8: computes error rates, and writes results.json, RESULTS.md and report.html.
set -euo pipefail

cmd=run.py
help_message="Usage: steps/score.sh [--cmd CMD] EXP_DIR"
# shellcheck source=utils/step.sh
. "$(dirname "$0")/../utils/step.sh"

launch_jobs "$experiment_directory/log/score.log" khumbu stage score "$experiment_directory"
