#!/usr/bin/env bash
# Runs the stages of a recipe. Without --recipe-dir, it trains on synthetic speech, which needs no download.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

stage=0
stop_stage=9
config=
set=()
name=
corpus_dir=
work_dir=
nj=2
cmd=
submit=false
dry_run=false
recipe_dir=$root

help_message="Usage: run.sh [options]

  --stage N          the first stage to run: 0 download, 1 manifests, 2 features, 3 tokens, 4 language models,
                     5 training, 6 averaging, 7 decoding, 8 scoring, 9 export. Up-to-date stages are skipped.
  --stop-stage N     the last stage to run
  --config FILE      a YAML file, or the name of one in the recipe's conf/
  --set KEY=VALUE    override a setting; may be repeated
  --name NAME        the experiment name; its outputs are written to exp/NAME
  --corpus-dir DIR   a corpus that is already on disk; later runs in the same work directory reuse this value
  --work-dir DIR     the parent directory of download/, data/ and exp/ (default: the recipe directory)
  --nj N             the number of parallel jobs for feature extraction and decoding (default: $nj)
  --cmd CMD          the launcher command for all jobs, overriding cmd.sh
  --submit           submit the stages to the cluster and exit; monitor them with khumbu status
  --dry-run          print the jobs instead of running them

Example: run.sh --name longer --set train.epochs=40"

command_line=("$0" "$@")
. "$root/utils/parse_options.sh"
(($# == 0)) || exit_with_error "Unexpected argument \"$1\". See run.sh --help."
[[ $nj =~ ^[1-9][0-9]*$ ]] || exit_with_error "--nj must be a positive integer, got \"$nj\"."

"$root/utils/setup.sh" --if-needed
. "$root/path.sh"
. "$root/utils/signals.sh"
. "$root/utils/stages.sh"
initialize_run

run_stage 0 download.sh
run_stage 1 manifests.sh --cmd "$train_cmd"
run_stage 2 features.sh --cmd "$train_cmd" --nj "$nj"
run_stage 3 tokens.sh --cmd "$train_cmd"
run_stage 4 lm.sh --cmd "$train_cmd"
run_stage 5 train.sh --cmd "$cuda_cmd"
run_stage 6 average.sh --cmd "$cuda_cmd"
run_stage 7 decode.sh --cmd "$decode_cmd" --cuda-cmd "$cuda_cmd" --nj "$nj"
run_stage 8 score.sh --cmd "$train_cmd"
run_stage 9 export.sh --cmd "$train_cmd"

finalize_run
