#!/usr/bin/env bash
# The root recipe's corpus: synthetic speech from espeak-ng. docs/stages.md describes how this script is called.
set -euo pipefail
action=$1 corpus=$2 out=$3
shift 3

case $action in
  download)
    if [[ $corpus -ef $out ]]; then
      khumbu data synthesize "$out"
    fi
    khumbu data find librispeech "$corpus" "$@"
    ;;
  prepare) khumbu data prepare librispeech "$corpus" "$out" "$@" ;;
esac
