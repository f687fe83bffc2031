"""Selects prebuilt k2 and kaldifeat wheels from their upstream index pages, for utils/setup.sh.

`python -m khumbu.setup.wheels torch` prints the torch version and uv backend to install for k2. It runs before torch is
installed. With `k2` or `kaldifeat`, it prints the URL of the wheel that matches the installed torch.
"""

import argparse
import html
import os
import re
import sys
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from packaging.specifiers import SpecifierSet
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from khumbu.base.errors import UserError
from khumbu.base.nvidia import CudaVersion, NvidiaGpu, detect_gpu, parse_version

_INDEX_URLS = {"k2": "https://k2-fsa.github.io/k2/", "kaldifeat": "https://csukuangfj.github.io/kaldifeat/"}
_BUILD_LABEL_PATTERN = re.compile(r"(?:cpu|cuda(?P<cuda>\d+\.\d+))\.torch(?P<torch>\d+\.\d+\.\d+)")
_PYTHON_DESCRIPTION = f"Python {sys.version_info.major}.{sys.version_info.minor}"
SUPPORTED_TORCH_VERSIONS = SpecifierSet(">=2.6,<3")


class Wheel(NamedTuple):
    """A prebuilt wheel. The fields are in order of precedence, so `max` selects the newest torch, CUDA and package."""

    torch_version: Version
    cuda_version: CudaVersion | None
    version: Version
    url: str

    @property
    def torch_backend(self) -> str:
        """The value of uv's `--torch-backend`."""
        return "cu{}{}".format(*self.cuda_version) if self.cuda_version else "cpu"


def format_build_label(torch_version: str, cuda_version: str | None) -> str:
    """Return the local version label of a wheel for this torch, such as `cuda12.8.torch2.8.0`."""
    backend = f"cuda{cuda_version}" if cuda_version else "cpu"
    return f"{backend}.torch{Version(torch_version).public}"


def get_page_url(package: str, with_cuda: bool) -> str:
    """Return the URL of the CPU or CUDA wheel index of `package`.

    The environment variables K2_WHEEL_PAGES and KALDIFEAT_WHEEL_PAGES override the base URL with a mirror.
    """
    base_url = os.environ.get(f"{package.upper()}_WHEEL_PAGES") or _INDEX_URLS[package]
    return f"{base_url.rstrip('/')}/{'cuda' if with_cuda else 'cpu'}.html"


def list_wheels(package: str, with_cuda: bool) -> list[Wheel]:
    """Return the wheels on the package's CPU or CUDA page that this interpreter can install."""
    page_url = get_page_url(package, with_cuda)
    try:
        with urllib.request.urlopen(page_url, timeout=30) as response:
            page_html = response.read().decode()
    except OSError as error:
        raise UserError(
            f"{page_url}: cannot be read ({error}). Set {package.upper()}_WHEEL_PAGES to a mirror."
        ) from error
    supported_tags = set(sys_tags())
    wheels = []
    for link in map(html.unescape, re.findall(r"""href=["']([^"'#]+\.whl)""", page_html)):
        try:
            name, version, _, tags = parse_wheel_filename(unquote(link.rpartition("/")[2]))
        except InvalidWheelFilename:
            continue
        label = _BUILD_LABEL_PATTERN.fullmatch(version.local or "")
        if name == package and label and tags & supported_tags and bool(label["cuda"]) == with_cuda:
            cuda_version = parse_version(label["cuda"] or "")
            wheels.append(Wheel(Version(label["torch"]), cuda_version, version, urljoin(page_url, link)))
    return wheels


def _supports_architecture(cuda_version: CudaVersion, compute_capability: tuple[int, int] | None) -> bool:
    """Return whether torch's build for `cuda_version` supports a GPU with `compute_capability`.

    Builds after CUDA 12.6 do not support GPUs older than Turing, and builds before 12.8 do not support Blackwell.
    """
    if compute_capability is None:
        return True
    if compute_capability < (7, 5):
        return cuda_version <= (12, 6)
    return compute_capability < (10, 0) or cuda_version >= (12, 8)


def select_k2_wheel(gpu: NvidiaGpu | None) -> Wheel:
    """Return the k2 wheel with the newest torch that runs on `gpu`, or on the CPU if `gpu` is None."""
    wheels = [wheel for wheel in list_wheels("k2", gpu is not None) if wheel.torch_version in SUPPORTED_TORCH_VERSIONS]
    target = _PYTHON_DESCRIPTION
    if gpu:
        if gpu.driver_cuda_version is None:
            raise UserError("nvidia-smi does not report the driver's CUDA version. Specify it with --cuda X.Y.")
        target += " on {}, whose driver supports CUDA {}.{}".format(gpu.name, *gpu.driver_cuda_version)
        cuda_versions = {wheel.cuda_version for wheel in wheels if wheel.cuda_version}
        cuda_versions = {
            version for version in cuda_versions if _supports_architecture(version, gpu.compute_capability)
        }
        supported_versions = {version for version in cuda_versions if version <= gpu.driver_cuda_version}
        if not supported_versions:
            # CUDA minor version compatibility excludes PTX compilation, so it is only the fallback.
            supported_versions = {version for version in cuda_versions if version[0] == gpu.driver_cuda_version[0]}
        wheels = [wheel for wheel in wheels if wheel.cuda_version in supported_versions]
    if not wheels:
        raise UserError(f"{get_page_url('k2', gpu is not None)}: has no k2 wheel for {target}.")
    return max(wheels)


def find_wheel_url(package: str, torch_version: str, cuda_version: str | None, needs_cuda: bool = True) -> str:
    """Return the URL of the newest wheel for an installed torch, whose `torch.version.cuda` is `cuda_version`.

    If `needs_cuda` is false, a CPU wheel also matches a CUDA build of torch.
    """
    with_cuda = cuda_version is not None
    wheels = list_wheels(package, with_cuda)
    build_label = format_build_label(torch_version, cuda_version)
    matching_wheels = [wheel for wheel in wheels if wheel.version.local == build_label]
    if matching_wheels:
        return max(matching_wheels).url
    if cuda_version and not needs_cuda:
        return find_wheel_url(package, torch_version, None)
    message = f"{get_page_url(package, with_cuda)}: has no {package} wheel for {build_label} and {_PYTHON_DESCRIPTION}."
    if wheels:
        message += f" The newest is for {max(wheels).version.local}; install that torch."
    raise UserError(message)


def main() -> None:
    """Print the torch version and backend, or the wheel URL, for the package named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["torch", *_INDEX_URLS])
    parser.add_argument("--cuda", type=parse_version, help="the driver's CUDA version, instead of this machine's")
    arguments = parser.parse_args()
    gpu = NvidiaGpu("a GPU", arguments.cuda, None) if arguments.cuda else detect_gpu()
    if arguments.package == "torch":
        wheel = select_k2_wheel(gpu)
        print(wheel.torch_version, wheel.torch_backend)
        return
    import torch

    print(find_wheel_url(arguments.package, torch.__version__, torch.version.cuda, needs_cuda=gpu is not None))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
