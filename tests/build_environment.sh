#!/usr/bin/env bash
# Builds a test environment with k2 or kaldifeat, unless it is already cached, and prints its directory.
#   tests/build_environment.sh k2                 a venv with PyPI's k2, Python 3.11 and torch 1.13.1 (3.5 GB)
#   tests/build_environment.sh kaldifeat PYTHON   a directory for PYTHON's PYTHONPATH
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=utils/install.sh
. "$root/utils/install.sh"

case $1 in
  k2) checksum=$(cat "$root"/requirements/k2-environment*.txt | cksum) ;;
  kaldifeat)
    versions=$("$2" -c 'import sys, torch; print(sys.version, torch.__version__)')
    checksum=$(cat - "$root/utils/build_kaldifeat.sh" <<<"$versions" | cksum)
    ;;
esac
environment_directory=${XDG_CACHE_HOME:-$HOME/.cache}/khumbu/test-environments/$1-${checksum%% *}

if [[ ! -f $environment_directory/built ]]; then
  echo "Building $environment_directory" >&2
  rm -rf "$environment_directory"
  if [[ $1 == k2 ]]; then
    base_python=$(find_python 3.11)
    create_venv "$base_python" "$environment_directory"
    python=$environment_directory/bin/python
    # uv and later versions of pip reject the file names of k2's wheels.
    install_packages "$python" --quiet --requirements - pip==23.2.1 <"$root/requirements/k2-environment.txt"
    "$python" -m pip install --quiet --no-deps --require-hashes --requirement "$root/requirements/k2-environment-wheel.txt"
  else
    "$root/utils/build_kaldifeat.sh" "$2" --target "$environment_directory"
  fi >&2
  touch "$environment_directory/built"
fi
echo "$environment_directory"
