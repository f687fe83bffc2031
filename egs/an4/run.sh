#!/usr/bin/env bash
# CMU AN4, which trains in minutes on a laptop. The stages and options are those of ../../run.sh.
recipe_directory=$(cd "$(dirname "$0")" && pwd)
exec "$recipe_directory/../../run.sh" --recipe-dir "$recipe_directory" "$@"
