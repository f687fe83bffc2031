"""Tests for installation: utils/setup.sh, k2 and kaldifeat wheel selection, GPU detection and `khumbu doctor`."""

import io
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from corpora import write_clips
from support import REPOSITORY_ROOT

from khumbu.base import optional
from khumbu.base.devices import select_device
from khumbu.base.errors import UserError
from khumbu.base.nvidia import NvidiaGpu, detect_gpu
from khumbu.setup.wheels import find_wheel_url, format_build_label, select_k2_wheel

PYTHON_TAG = "cp{0}{1}-cp{0}{1}".format(*sys.version_info)
PLATFORM_TAG = "manylinux_2_27_x86_64.manylinux_2_28_x86_64"
WHEEL_TAG = f"{PYTHON_TAG}-{PLATFORM_TAG}"
requires_linux_x86 = pytest.mark.skipif(
    sysconfig.get_platform() != "linux-x86_64", reason="the wheel names are for x86-64"
)

# Versions and platform tags of published wheels. The Python tag is replaced with this interpreter's.
K2_CUDA_WHEELS = [
    f"k2-1.24.4.dev20260625+cuda12.6.torch2.7.1-{WHEEL_TAG}",
    f"k2-1.24.4.dev20250807%2Bcuda12.8.torch2.8.0-{WHEEL_TAG}",
    f"k2-1.24.4.dev20260625+cuda12.8.torch2.8.0-{WHEEL_TAG}",
    f"k2-1.24.4.dev20260423+cuda13.0.torch2.11.0-{WHEEL_TAG}",
    f"k2-1.24.4.dev20260710+cuda13.2.torch2.13.0-{WHEEL_TAG}",
    "k2-1.24.4.dev20260128+cuda13.0.torch2.10.0-cp312-cp312-linux_aarch64",
    "not-a-wheel",
]
K2_CPU_WHEELS = [
    f"k2-1.24.4.dev20260710+cpu.torch2.8.0-{PYTHON_TAG}-manylinux_2_17_x86_64.manylinux2014_x86_64",
    f"k2-1.24.4.dev20260710+cpu.torch2.13.0-{WHEEL_TAG}",
    f"k2-1.24.4.dev20260625+cpu.torch2.11.0-{WHEEL_TAG}",
    "k2-1.24.4.dev20260710+cpu.torch2.8.0-cp311-cp311-win_amd64",
]
KALDIFEAT_CUDA_WHEELS = [
    f"kaldifeat-1.25.5.dev20250203+cuda12.1.torch2.5.1-{PYTHON_TAG}-manylinux_2_17_x86_64.manylinux2014_x86_64",
    f"kaldifeat-1.25.5.dev20250807+cuda12.8.torch2.8.0-{WHEEL_TAG}",
]


def make_index_page(*names):
    return "".join(f'<a href="wheels/{name}.whl">{name}</a><br/>\n' for name in names).encode()


@pytest.fixture
def wheel_server(server, monkeypatch):
    """A local server with mock wheel index pages, configured as the mirror for k2 and kaldifeat."""
    server.files["/k2/cuda.html"] = make_index_page(*K2_CUDA_WHEELS)
    server.files["/k2/cpu.html"] = make_index_page(*K2_CPU_WHEELS)
    server.files["/kaldifeat/cuda.html"] = make_index_page(*KALDIFEAT_CUDA_WHEELS)
    monkeypatch.setenv("K2_WHEEL_PAGES", f"{server.url}/k2")
    monkeypatch.setenv("KALDIFEAT_WHEEL_PAGES", f"{server.url}/kaldifeat/")
    return server


def write_script(path, body):
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """The first directory on the PATH. Its nvidia-smi finds no GPU until `mock_gpu` replaces it."""
    directory = tmp_path / "bin"
    directory.mkdir()
    write_script(directory / "nvidia-smi", "echo No devices were found; exit 6")
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return directory


def mock_gpu(bin_directory, header="CUDA Version: 12.8"):
    """Install a mock nvidia-smi that reports an A100, with `header` as the CUDA version in its banner."""
    write_script(
        bin_directory / "nvidia-smi",
        f"""case $1 in
          -L) echo "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-0)" ;;
          --query-gpu=*) echo 8.0 ;;
          *) echo "| NVIDIA-SMI 570.86.15    Driver Version: 570.86.15    {header}     |" ;;
        esac""",
    )


@pytest.mark.parametrize(("header", "expected"), [("CUDA Version: 12.8", (12, 8)), ("CUDA UMD Version: 13.4", (13, 4))])
def test_detect_gpu_parses_nvidia_smi(bin_directory, header, expected):
    assert detect_gpu() is None
    mock_gpu(bin_directory, header)
    assert detect_gpu() == NvidiaGpu("NVIDIA A100-SXM4-40GB", expected, (8, 0))


@requires_linux_x86
@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (None, "2.13.0 cpu"),
        (NvidiaGpu("H100", (13, 4), (9, 0)), "2.13.0 cu132"),
        (NvidiaGpu("H100", (13, 0), (9, 0)), "2.11.0 cu130"),
        (NvidiaGpu("A100", (12, 9), (8, 0)), "2.8.0 cu128"),
        (NvidiaGpu("A100", (12, 2), (8, 0)), "2.8.0 cu128"),
        (NvidiaGpu("V100", (13, 0), (7, 0)), "2.7.1 cu126"),
    ],
)
def test_select_k2_wheel_returns_newest_torch_that_gpu_supports(wheel_server, gpu, expected):
    wheel = select_k2_wheel(gpu)
    assert f"{wheel.torch_version} {wheel.torch_backend}" == expected


@requires_linux_x86
def test_find_wheel_url_requires_exact_torch_patch_version(wheel_server):
    assert find_wheel_url("k2", "2.8.0+cu128", "12.8") == f"{wheel_server.url}/k2/wheels/{K2_CUDA_WHEELS[2]}.whl"
    assert find_wheel_url("kaldifeat", "2.8.0+cu128", "12.8").endswith(f"/{KALDIFEAT_CUDA_WHEELS[1]}.whl")
    assert find_wheel_url("k2", "2.13.0", "13.0", needs_cuda=False).endswith(f"/{K2_CPU_WHEELS[1]}.whl")
    with pytest.raises(UserError, match=r"no k2 wheel for cuda12\.8\.torch2\.8\.1 .* cuda13\.2\.torch2\.13\.0"):
        find_wheel_url("k2", "2.8.1", "12.8")
    with pytest.raises(UserError, match=r"no k2 wheel .* supports CUDA 11\.4"):
        select_k2_wheel(NvidiaGpu("T4", (11, 4), (7, 5)))
    with pytest.raises(UserError, match=r"cpu\.html: cannot be read"):
        find_wheel_url("kaldifeat", "2.13.0", None)


@pytest.mark.parametrize(
    ("torch_cuda", "expected"), [(None, "built without CUDA"), ("13.2", "needs CUDA 13.2, .* supports only 12.8")]
)
def test_auto_device_rejects_a_gpu_that_torch_cannot_use(bin_directory, monkeypatch, cli, torch_cuda, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert select_device().type == "cpu"
    mock_gpu(bin_directory)
    with pytest.raises(UserError, match=f"A100.*{expected}.*train.device: cpu"):
        select_device()
    assert "cannot use this machine's NVIDIA A100" in cli("doctor").stdout
    assert select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device().type == "cpu"


def test_auto_device_reports_a_driver_mismatch(bin_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_script(
        bin_directory / "nvidia-smi", "echo Failed to initialize NVML: Driver/library version mismatch; exit 18"
    )
    with pytest.raises(UserError, match="Reboot"):
        select_device()


@pytest.fixture
def checkout(tmp_path, bin_directory, monkeypatch):
    """A checkout for this Python version. Its mock uv logs its arguments to uv.log and links this site-packages."""
    root = tmp_path / "my checkout"
    for name in "utils", "requirements":
        shutil.copytree(REPOSITORY_ROOT / name, root / name)
    shutil.copy(REPOSITORY_ROOT / "pyproject.toml", root)
    (root / "src").symlink_to(REPOSITORY_ROOT / "src")
    version = sysconfig.get_python_version()
    (root / ".python-version").write_text(f"{version}\n")
    (bin_directory / f"python{version}").symlink_to(sys._base_executable)
    write_script(bin_directory / "python3", "exit 1")
    write_script(
        bin_directory / "uv",
        f"""case $1 in
          --version) echo uv 99.0.0 ;;
          pip) echo "$*" >>"{root}/uv.log"
            echo "{Path(torch.__file__).parents[1]}" >"{root}/.venv/lib/python{version}/site-packages/linked.pth" ;;
        esac""",
    )
    monkeypatch.delenv("KHUMBU_PYTHON", raising=False)
    return root


def run_setup(checkout, *arguments):
    return subprocess.run([checkout / "utils/setup.sh", *arguments], capture_output=True, text=True)


def test_setup_without_the_required_python_keeps_the_old_venv(checkout):
    (checkout / ".python-version").write_text("3.99\n")
    (checkout / ".venv/lib/python3.11").mkdir(parents=True)
    result = run_setup(checkout)
    assert result.returncode == 2
    assert "uv python install 3.99" in result.stderr
    assert (checkout / ".venv/lib/python3.11").is_dir()


@pytest.mark.slow
def test_setup_rebuilds_a_venv_of_another_python_version(checkout):
    (checkout / ".venv/lib/python3.9").mkdir(parents=True)
    (checkout / ".venv/bin").mkdir()
    write_script(checkout / ".venv/bin/python", "exit 0")
    for _ in range(2):
        result = run_setup(checkout, "--if-needed")
        assert result.returncode == 0, result.stderr
    assert [path.name for path in (checkout / ".venv/lib").iterdir()] == [f"python{sysconfig.get_python_version()}"]
    (command,) = (checkout / "uv.log").read_text().splitlines()
    assert command.split()[-1] in (REPOSITORY_ROOT / "requirements/pinned.txt").read_text().split()


@requires_linux_x86
@pytest.mark.slow
def test_setup_with_gpu_installs_torch_for_k2_and_builds_missing_kaldifeat(checkout, bin_directory, wheel_server):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    write_script(checkout / "utils/build_kaldifeat.sh", f'echo source build >>"{checkout}/uv.log"')
    mock_gpu(bin_directory, "CUDA Version: 13.0")
    result = run_setup(checkout)
    assert result.returncode == 0, result.stderr
    commands = (checkout / "uv.log").read_text()
    assert "torch==2.11.0 --torch-backend cu130" in commands
    assert "torch==" not in (checkout / ".venv/constraints.txt").read_text()
    assert ("source build" in commands) != optional.is_installed("kaldifeat")


def test_frozen_objects_are_collected_at_exit_if_triton_is_loaded():
    """Triton's bindings report objects that remain frozen by `gc.freeze` as leaks."""
    code = """
import atexit, gc, sys
atexit.register(lambda: print(gc.get_freeze_count()))
from khumbu.cli.options import suspend_garbage_collection
with suspend_garbage_collection():
    sys.modules["triton"] = sys
"""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT / "src")}
    assert run_python("-c", code, env=environment).stdout == "0\n"


@pytest.fixture
def mismatched_k2_environment(tmp_path):
    """Environment variables under which `import k2` fails as if it were built for another torch version."""
    (tmp_path / "k2.py").write_text("raise ImportError('k2 was built using PyTorch 2.1.0')")
    return {**os.environ, "PYTHONPATH": f"{tmp_path}:{REPOSITORY_ROOT / 'src'}"}


def run_python(*arguments, env):
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


def test_mismatched_k2_is_reported_and_auto_falls_back_to_builtin(mismatched_k2_environment):
    result = run_python("-m", "khumbu", "doctor", env=mismatched_k2_environment)
    assert result.returncode == 1
    assert "loss.engine: auto         builtin" in result.stdout
    for expected_text in (
        "built using PyTorch 2.1.0",
        format_build_label(torch.__version__, torch.version.cuda),
        "utils/setup.sh --k2",
    ):
        assert expected_text in result.stdout
    code = """
from khumbu.base.optional import should_use_package
print(should_use_package("k2", "loss.engine", "auto", "cpu"))
should_use_package("k2", "loss.engine", "k2", "cpu")
"""
    result = run_python("-c", code, env=mismatched_k2_environment)
    assert result.stdout == "False\n"
    assert "UserError: loss.engine: k2 needs k2, but k2 does not load" in result.stderr


def test_missing_package_error_contains_install_command(monkeypatch):
    monkeypatch.setattr(optional, "get_unavailable_reason", lambda package, _: f"{package} is not installed.")
    with pytest.raises(UserError, match=r"utils/setup\.sh --kaldifeat"):
        optional.should_use_package("kaldifeat", "features.extractor", "kaldifeat", "cpu")


@pytest.mark.k2
def test_doctor_detects_k2(cli):
    assert "loss.engine: auto         k2" in cli("doctor").stdout


def make_wheel(name, source):
    """Return the bytes of a wheel whose only module contains the Python code `source`."""
    package, version = name.split("-")[:2]
    dist_info = f"{package}-{version}.dist-info"
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as wheel:
        wheel.writestr(f"{package}.py", source)
        wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        record = f"{package}.py,,\n{dist_info}/METADATA,,\n{dist_info}/WHEEL,,\n{dist_info}/RECORD,,\n"
        wheel.writestr(f"{dist_info}/RECORD", record)
    return content.getvalue()


@pytest.mark.slow
def test_setup_installs_matching_wheels_and_removes_unimportable_wheel(tmp_path, wheel_server):
    """Uses the real uv and mock wheels, in a virtual environment that links the current site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site_packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (site_packages / "linked.pth").write_text(str(Path(torch.__file__).parents[1]))
    environment = {**os.environ, "KHUMBU_PYTHON": str(tmp_path / "env/bin/python")}
    for package, source, is_importable in [
        ("k2", "raise ImportError('undefined symbol')", False),
        ("k2", "with_cuda = True", True),
        ("kaldifeat", "", True),
    ]:
        name = f"{package}-1.25.5.dev20250807+{format_build_label(torch.__version__, torch.version.cuda)}-py3-none-any"
        for page_name in "cpu.html", "cuda.html":
            wheel_server.files[f"/{package}/{page_name}"] = make_index_page(name)
        wheel_server.files[f"/{package}/wheels/{name}.whl"] = make_wheel(name, source)
        command = [REPOSITORY_ROOT / "utils/setup.sh", f"--{package}"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (result.returncode == 0) == is_importable, result.stderr
        assert (site_packages / f"{package}.py").exists() == is_importable, result.stderr
        assert (f"{package} was not installed" in result.stderr) != is_importable


@pytest.mark.slow
@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_recipe_without_checkout(tmp_path, install_source):
    """Installs into a virtual environment that links the current site-packages and is not on the PATH."""

    def get_ignored_names(directory, names):
        patterns = [".*", "__pycache__"]
        if not Path(directory).is_relative_to(REPOSITORY_ROOT / "src"):
            patterns += ["data", "download", "exp", "tests"]
        return shutil.ignore_patterns(*patterns)(directory, names)

    repository_copy = shutil.copytree(REPOSITORY_ROOT, tmp_path / "copy", ignore=get_ignored_names)
    run_command = partial(subprocess.run, check=True, env={**os.environ, "PYTHONPATH": "", "KHUMBU_PYTHON": ""})
    if install_source == "wheel":
        run_command([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository_copy])
        package = next(tmp_path.glob("*.whl"))
    else:
        for git_arguments in "init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test":
            run_command(["git", *git_arguments.split()], cwd=repository_copy)
        package = f"git+{repository_copy.as_uri()}"
    run_command([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my env"])
    run_command(
        [sys.executable, "-m", "pip", "--python", tmp_path / "my env/bin/python", "install", "-q", "--no-deps", package]
    )
    site_packages = next((tmp_path / "my env").glob("lib/*/site-packages"))
    (site_packages / "linked.pth").write_text(str(Path(torch.__file__).parents[1]))
    shutil.rmtree(repository_copy)

    corpus_directory = tmp_path / "corpus"
    recipe_directory = corpus_directory / "my-recipe"
    write_clips(corpus_directory, 12)
    run_command([tmp_path / "my env/bin/khumbu", "new", "my-recipe", "--from", "clips.csv"], cwd=corpus_directory)
    if install_source == "wheel":
        recipe_options = ["--set=train.epochs=1", "--set=decode.methods=ctc-greedy"]
    else:
        recipe_options = ["--stop-stage=1"]
    run_command([recipe_directory / "run.sh", *recipe_options], cwd="/")
    assert str(REPOSITORY_ROOT) not in (recipe_directory / "run.sh").read_text()
    assert (recipe_directory / "data/manifests/report.txt").exists()
    assert (recipe_directory / "exp/default/results.json").exists() == (install_source == "wheel")
