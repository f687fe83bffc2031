#!/usr/bin/env bash
# Builds kaldifeat from its source distribution against the torch of PYTHON, and installs it there.
# Requires a C++ compiler and make.
set -euo pipefail

if (($# < 1)); then
  echo "Usage: $0 PYTHON [UV_PIP_INSTALL_OPTION]..." >&2
  exit 2
fi
python=$1
shift
# shellcheck source=utils/install.sh
. "$(dirname "$0")/install.sh"

for tool in c++ make; do
  if ! command -v "$tool" >/dev/null; then
    echo "kaldifeat is built from source, and $tool is not installed." >&2
    exit 1
  fi
done

# kaldifeat interpolates these paths into a shell command, so they must not contain spaces.
build_directory=$(mktemp -d /tmp/kaldifeat.XXXXXX)
trap 'rm -rf "$build_directory"' EXIT
install_packages "$python" --quiet --target "$build_directory/tools" cmake pybind11 setuptools wheel
printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$python" >"$build_directory/python"
chmod +x "$build_directory/python"

# Its CMake would download pybind11. Substitute an empty project, and use the pybind11 installed above.
mkdir "$build_directory/empty"
touch "$build_directory/empty/CMakeLists.txt"
echo 'find_package(pybind11 CONFIG REQUIRED)' >"$build_directory/pybind11.cmake"

# A CUDA build of torch has a CMake config that requires the CUDA toolkit. kaldifeat has no CUDA source and uses the
# GPU through torch's dispatcher, so this config replaces it. kaldifeat defines TORCH_DIR.
cat >"$build_directory/TorchConfig.cmake" <<'CMAKE'
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE "${TORCH_DIR}/include" "${TORCH_DIR}/include/torch/csrc/api/include")
target_precompile_headers(torch INTERFACE <torch/script.h>)
foreach(name c10 torch_cpu)
  target_link_libraries(torch INTERFACE "${TORCH_DIR}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
set(TORCH_LIBRARIES torch)
CMAKE

torch_settings=$("$python" -c 'import torch
print(20 if torch.__version__ >= "2.12" else 17, int(torch.compiled_with_cxx11_abi()))')
read -r cxx_standard cxx11_abi <<<"$torch_settings"
cmake_args=(
  -DCMAKE_BUILD_TYPE=Release
  -DCMAKE_INSTALL_LIBDIR=lib
  -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF
  "-DCMAKE_CXX_STANDARD=$cxx_standard"
  "-DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=$cxx11_abi"
  "-DTorch_DIR=$build_directory"
  "-DPYTHON_EXECUTABLE=$build_directory/python"
  "-DFETCHCONTENT_SOURCE_DIR_PYBIND11=$build_directory/empty"
  "-DCMAKE_PROJECT_kaldifeat_INCLUDE=$build_directory/pybind11.cmake"
  "-Dpybind11_DIR=$build_directory/tools/pybind11/share/cmake/pybind11"
)

export PATH=$build_directory/tools/cmake/data/bin:$PATH PYTHONPATH=$build_directory/tools TMPDIR=$build_directory
export KALDIFEAT_CMAKE_ARGS=${cmake_args[*]}
KALDIFEAT_MAKE_ARGS=-j$(getconf _NPROCESSORS_ONLN) \
  install_packages "$python" --no-deps --no-build-isolation --no-cache --reinstall "$@" kaldifeat==1.24
