#!/usr/bin/env bash
# LibriSpeech: --config mini (the default), 100h or 960h. The stages and options are those of ../../run.sh.
recipe_directory=$(cd "$(dirname "$0")" && pwd)
KHUMBU_CONFIG=mini exec "$recipe_directory/../../run.sh" --recipe-dir "$recipe_directory" "$@"
