# shellcheck shell=bash
# Functions that find Python, create virtual environments and install packages.

uv_version=0.14.0

# find_python VERSION: prints the path of a Python X.Y interpreter, or fails with installation instructions.
find_python() {
  local candidate
  local version_check="import sys; assert '%d.%d' % sys.version_info[:2] == '$1'; print(sys._base_executable)"
  for candidate in "python$1" python3 "$(uv python find --system --no-project "$1" 2>/dev/null)"; do
    # A pyenv shim runs only the selected version.
    PYENV_VERSION=$1 "$candidate" -c "$version_check" 2>/dev/null && return
    PYENV_VERSION=system "$candidate" -c "$version_check" 2>/dev/null && return
  done
  echo "Error: Python $1 is required, and there is no python$1 on the PATH. Install it with \`uv python install $1\`" \
    "(no root needed; \`pip install uv\` provides uv), pyenv, conda or your package manager, and run again." >&2
  return 1
}

# run_uv PYTHON ARGUMENT...: runs the uv on the PATH if it is at least $uv_version.
# Otherwise PYTHON's pip installs that version into the cache directory, once.
run_uv() {
  local python=$1 installed_version
  local uv_directory=${XDG_CACHE_HOME:-$HOME/.cache}/khumbu/uv-$uv_version
  shift
  installed_version=$(uv --version 2>/dev/null | cut -d ' ' -f 2) || true
  if printf '%s\n' "$uv_version" "$installed_version" | sort --check=quiet --version-sort; then
    uv "$@"
    return
  fi
  if [[ ! -x $uv_directory/bin/uv ]]; then
    "$python" -m pip install --quiet --upgrade --target "$uv_directory" "uv==$uv_version" || {
      echo "Error: uv $uv_version or later is required, and pip could not install it. Put it on the PATH." >&2
      return 1
    }
  fi
  "$uv_directory/bin/uv" "$@"
}

# install_packages PYTHON ARGUMENT...: runs `uv pip install` for PYTHON's environment.
install_packages() {
  run_uv "$1" pip install --python "$1" --compile-bytecode "${@:2}"
}

# create_venv BASE_PYTHON DIRECTORY: replaces DIRECTORY with an empty virtual environment that has pip.
create_venv() {
  "$1" -m venv --clear "$2" >&2 || run_uv "$1" venv --clear --seed --python "$1" "$2"
}
