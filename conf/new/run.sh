#!/usr/bin/env bash
# Prepares the corpus, trains, decodes and scores. Run it again to resume, or after a change. See run.sh --help.
recipe_directory=$(cd "$(dirname "$0")" && pwd)

# The installation that generated this recipe. If it does not exist, the khumbu on PATH is used.
khumbu_command=(KHUMBU)
[[ -x ${khumbu_command[0]} ]] || khumbu_command=(khumbu)
exec "${khumbu_command[@]}" run --recipe-dir "$recipe_directory" "$@"
