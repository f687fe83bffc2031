#!/usr/bin/env bash
# Runs the tests. Other arguments are passed to pytest.
#   --all   also run the slow tests and those that need k2, kaldifeat, Triton, Slurm, Grid Engine, sclite or Chromium
#   --gpu   run the tests that take a device on the GPU, then the GPU benchmarks. If ICEFALL is the path of an icefall
#           checkout, the training step is benchmarked against it.
set -euo pipefail
cd "$(dirname "$0")/.."
utils/setup.sh --if-needed
. ./path.sh
python=${KHUMBU_PYTHON:-$PWD/.venv/bin/python}
pytest=("$python" -m pytest -rs)

if [[ ${1:-} == --gpu ]]; then
  "${pytest[@]}" --slow "$@"
  export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH}
  "$python" benchmarks/loss.py
  exec "$python" benchmarks/train_step.py ${ICEFALL:+--icefall "$ICEFALL"}
fi

parallel_pytest=("${pytest[@]}")
if "$python" -c 'import xdist' 2>/dev/null; then
  parallel_pytest+=(--numprocesses auto --maxprocesses 4 --dist loadfile)
fi
if [[ ${1:-} != --all ]]; then
  exec "${parallel_pytest[@]}" "$@"
fi
shift

tests/debian.sh chromium sctk
"${parallel_pytest[@]}" --slow --require triton -m "not (k2 or kaldifeat or slurm or sge)" "$@"

# The scheduler tests use little CPU, so the test environments are built concurrently. This is a pipeline because
# Ctrl-C terminates both of its sides, but would not terminate a background job.
for package in kaldifeat k2; do nice tests/build_environment.sh "$package" "$python" >/dev/null; done | {
  exec </dev/null
  tests/slurm.sh "${pytest[@]}" -m slurm tests/jobs/test_cluster.py "$@"
  tests/sge.sh "${pytest[@]}" -m sge tests/jobs/test_cluster.py "$@"
}

kaldifeat_directory=$(tests/build_environment.sh kaldifeat "$python")
PYTHONPATH=$kaldifeat_directory "${pytest[@]}" --slow --require kaldifeat -m kaldifeat "$@"

k2_python=$(tests/build_environment.sh k2)/bin/python
mapfile -t k2_test_files < <(grep -l mark.k2 tests/*/test_*.py)
# The k2 environment needs a separate Numba cache, since it has a different NumPy version.
NUMBA_CACHE_DIR=${k2_python%/bin/python}/numba KHUMBU_PYTHON=$k2_python \
  "$k2_python" -m pytest -rs --slow --require k2 -m k2 "${k2_test_files[@]}" "$@"
