#!/usr/bin/env bash
# Creates .venv with the Python of .python-version and the pinned libraries. Needs neither root nor a compiler.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

k2=false
kaldifeat=false
cuda=
if_needed=false
help_message="Usage: utils/setup.sh [--k2] [--kaldifeat] [--cuda X.Y]

  --k2          install k2, with the newest torch that it has a wheel for and that the NVIDIA driver supports
  --kaldifeat   install kaldifeat: its wheel if one matches torch, otherwise from source, which needs a C++ compiler
  --cuda X.Y    as --k2, for a driver that supports CUDA X.Y; for a login node that has no GPU itself
  --if-needed   do nothing if the environment is up to date

With an NVIDIA GPU, both packages are tried by default. With KHUMBU_PYTHON set, only the packages that these options
name are installed, into that environment, and its torch is not changed.

Example: utils/setup.sh --k2 && . ./path.sh && khumbu doctor"
# shellcheck source=utils/parse_options.sh
. "$root/utils/parse_options.sh"
(($# == 0)) || exit_with_error "Unexpected argument \"$1\". See setup.sh --help."
[[ $cuda =~ ^([0-9]+\.[0-9]+)?$ ]] || exit_with_error "--cuda must be a version such as 12.8, got \"$cuda\"."
# shellcheck source=utils/install.sh
. "$root/utils/install.sh"

venv_directory=$root/.venv
python=${KHUMBU_PYTHON:-$venv_directory/bin/python}
pinned_requirements=$root/requirements/pinned.txt
[[ -z $cuda ]] || k2=true
# Only the failure of an explicitly requested package fails the script.
k2_required=$k2
kaldifeat_required=$kaldifeat

run_python() {
  PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH} "$python" -P "$@"
}

has_gpu() {
  nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null
}

is_installed_in_venv() {
  compgen -G "$venv_directory/lib/*/site-packages/$1-*.dist-info" >/dev/null
}

# check_package PACKAGE: fails, printing the reason, unless k2 or kaldifeat is usable with the installed torch.
check_package() {
  run_python -c "import sys, torch; from khumbu.base import optional
sys.exit(optional.get_unavailable_reason('$1', 'cuda' if torch.cuda.is_available() else 'cpu'))"
}

# install_libraries TORCH_REQUIREMENT [UV_OPTION]...: installs khumbu, the pinned libraries and the specified torch.
install_libraries() {
  grep -v '^torch==' "$pinned_requirements" >"$venv_directory/constraints.txt"
  # uv splits the value of --constraint at spaces, so the path is relative.
  (cd "$root" && install_packages "$python" --constraint .venv/constraints.txt --editable '.[all,dev]' "$@")
}

# k2's wheels must match torch to the patch release, so the wheel determines the torch version.
install_torch_for_k2() {
  local selection version backend
  install_packages "$python" "$(grep '^packaging==' "$pinned_requirements")" || return
  selection=$(run_python -m khumbu.setup.wheels torch ${cuda:+--cuda "$cuda"}) || return
  read -r version backend <<<"$selection"
  echo "Selected torch $version ($backend), the newest that k2 has a wheel for." >&3
  if [[ $backend == cpu && $(uname) == Linux ]]; then
    echo "No NVIDIA GPU was found. To train on another node's GPU, run utils/setup.sh --cuda X.Y." >&3
  fi
  install_libraries "torch==$version" --torch-backend "$backend" --reinstall-package torch ||
    install_libraries "torch==$version" # For sites that reach only their default package index.
}

install_environment() {
  local pinned_torch
  pinned_torch=$(grep '^torch==' "$pinned_requirements")
  if $k2 && install_torch_for_k2; then
    return
  fi
  # The default build of torch may need a newer driver than this machine has.
  if has_gpu && install_libraries "${pinned_torch/==/<=}" --torch-backend auto --reinstall-package torch; then
    return
  fi
  install_libraries "$pinned_torch"
}

install_k2() {
  local wheel_url
  wheel_url=$(run_python -m khumbu.setup.wheels k2) &&
    install_packages "$python" graphviz &&
    install_packages "$python" --no-deps --reinstall "$wheel_url"
}

install_kaldifeat() {
  local wheel_url
  if wheel_url=$(run_python -m khumbu.setup.wheels kaldifeat) &&
    install_packages "$python" --no-deps --reinstall "$wheel_url" && check_package kaldifeat; then
    return
  fi
  echo "Building kaldifeat from source, which takes a few minutes." >&3
  "$root/utils/build_kaldifeat.sh" "$python"
}

# install_optional_package PACKAGE: installs k2 or kaldifeat. On failure, uninstalls it and prints the cause.
install_optional_package() {
  local log_path
  check_package "$1" 2>/dev/null && return
  log_path=$(mktemp)
  echo "Installing $1." >&2
  if "install_$1" &>"$log_path" && check_package "$1" &>>"$log_path"; then
    rm "$log_path"
    return
  fi
  run_uv "$python" pip uninstall --python "$python" "$1" &>/dev/null || true
  tail -n 3 "$log_path" >&2
  echo "$1 was not installed; khumbu works without it. The log is $log_path." >&2
  return 1
}

update_venv() {
  local version base_python checksum is_current=false
  version=$(<"$root/.python-version")
  checksum=$(cat "$root/pyproject.toml" "$pinned_requirements" - <<<"$root" | cksum)
  if [[ -x $python && -d $venv_directory/lib/python$version && -f $venv_directory/installed &&
    $(<"$venv_directory/installed") == "$checksum" ]]; then
    is_current=true
  fi
  if $is_current && $if_needed; then
    exit
  fi

  # An update keeps the optional packages of the previous environment.
  if is_installed_in_venv k2; then k2=true; fi
  if is_installed_in_venv kaldifeat; then kaldifeat=true; fi
  if ! $k2_required && ! $kaldifeat_required && has_gpu; then
    k2=true
    kaldifeat=true
  fi
  if [[ -z $cuda && -f $venv_directory/cuda ]]; then
    cuda=$(<"$venv_directory/cuda")
  elif [[ $cuda ]]; then
    is_current=false
  fi
  if $is_current && has_gpu && ! run_python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    is_current=false
  fi
  if $is_current && { ! $k2 || check_package k2 2>/dev/null; }; then
    return
  fi

  if [[ ! -x $python || ! -d $venv_directory/lib/python$version ]]; then
    base_python=$(find_python "$version") || exit 2
    echo "Creating $venv_directory with Python $version." >&2
    create_venv "$base_python" "$venv_directory" ||
      exit_with_error "$base_python cannot create a virtual environment." \
        "Install uv, or on Debian and Ubuntu python$version-venv."
  fi
  echo "Installing khumbu and its libraries into $venv_directory. This takes a few minutes, once." >&2
  rm -f "$venv_directory/installed"
  local log_path=$venv_directory/setup.log
  install_environment &>"$log_path" ||
    exit_with_error "$(tail -n 8 "$log_path")"$'\n'"The installation failed; see $log_path. Run again to resume."
  echo "$checksum" >"$venv_directory/installed"
  [[ -z $cuda ]] || echo "$cuda" >"$venv_directory/cuda"
}

exec 3>&2 # File descriptor 3 displays progress messages while stdout and stderr are redirected to a log.
if [[ ${KHUMBU_PYTHON:-} ]]; then
  command -v "$python" >/dev/null || exit_with_error "KHUMBU_PYTHON is $python, which is not an executable."
else
  update_venv
fi

exit_code=0
if $k2 && ! install_optional_package k2 && $k2_required; then exit_code=1; fi
if $kaldifeat && ! install_optional_package kaldifeat && $kaldifeat_required; then exit_code=1; fi
((exit_code == 0))
