#!/usr/bin/env bash
# Reads the corpus for stage 1. The first source is corpus.source in conf/recipe.yaml.
set -euo pipefail
action=$1 source=$2 out=$3

# shellcheck disable=SC2034 # Relative paths in more_sources use it.
conf=$(dirname "$0")/../conf
more_sources=(SOURCES)
options=(OPTIONS) # See khumbu data import --help.

if [[ $action == prepare ]]; then
  khumbu data import "$source" ${more_sources[@]+"${more_sources[@]}"} "$out" --parts ${options[@]+"${options[@]}"}
fi
