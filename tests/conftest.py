"""Command-line options, marker handling and fixtures for all tests."""

import logging
import os
import threading

import pytest
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from servers import FileServer
from support import SHARED_DATA_DIRECTORY

from khumbu.base import optional
from khumbu.cli.main import main

settings.register_profile(
    "fast", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fast")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.
torch.set_num_threads(1)  # Threads do not speed up small tensors, and slow them down under CPU contention.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--gpu", action="store_true", help="run only the tests that use a GPU, on the GPU")
    parser.addoption("--require", action="append", default=[], help="a package whose absence fails instead of skipping")


def pytest_configure(config):
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} detects no GPU. Set KHUMBU_PYTHON to a Python whose torch does."
        )
    for package in config.getoption("--require"):
        if reason := optional.get_unavailable_reason(package):
            raise pytest.UsageError(reason)


def pytest_collection_modifyitems(config, items):
    def uses_gpu(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("device") == "cuda" or item.get_closest_marker("triton")

    if config.getoption("--gpu"):
        items[:] = filter(uses_gpu, items)


def pytest_runtest_setup(item):
    for package in "k2", "kaldifeat", "triton":
        if not item.get_closest_marker(package):
            continue
        if reason := optional.get_unavailable_reason(package):
            pytest.skip(f"{reason} tests/run.sh --all builds it.")
    for scheduler in "slurm", "sge":
        if item.get_closest_marker(scheduler) and f"KHUMBU_TEST_{scheduler.upper()}" not in os.environ:
            pytest.skip(f"needs the scheduler that tests/{scheduler}.sh starts; tests/run.sh --all runs it")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow, or needs a download; tests/run.sh --all runs it")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Point XDG_CACHE_HOME at a temporary directory, but keep the user's Hugging Face cache."""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The directory of public test data. The test is skipped if it is missing."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(f"needs the public test data in {SHARED_DATA_DIRECTORY}")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each available device. TF32 convolutions are disabled, so that GPU results have fp32 precision."""
    torch.backends.cudnn.allow_tf32 = False
    return torch.device(request.param)


@pytest.fixture
def cli():
    """A function that runs `khumbu ARGUMENTS` in this process. Any exception except SystemExit fails the test."""

    def invoke_cli(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke_cli


@pytest.fixture(autouse=True)
def process_state_cleanup():
    """Reset the denormal mode and the logging configuration, which CLI commands change for the entire process."""
    yield
    torch.set_flush_denormal(False)
    logger = logging.getLogger("khumbu")
    logger.handlers = []
    logger.propagate = True


@pytest.fixture
def server():
    """A local HTTP file server that runs in a background thread."""
    with FileServer() as file_server:
        threading.Thread(target=file_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield file_server
        file_server.shutdown()
