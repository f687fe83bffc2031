# shellcheck shell=bash
# `. ./path.sh` adds khumbu and the launchers to PATH. KHUMBU_PYTHON selects an interpreter other than that of .venv.
KHUMBU_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")" && pwd)
export KHUMBU_ROOT
if [[ -z ${KHUMBU_PYTHON:-} ]]; then
  PATH=$KHUMBU_ROOT/.venv/bin:$PATH
elif [[ $KHUMBU_PYTHON == [!/]*/* ]]; then
  KHUMBU_PYTHON=$PWD/$KHUMBU_PYTHON # Make it absolute, since jobs run in other directories.
fi
export PATH=$KHUMBU_ROOT/utils:$PATH
