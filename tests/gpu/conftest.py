import os

import pytest

from sisyphus.base import visible_gpus


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run on CPUs, which checks only these tests' own logic")


@pytest.fixture(scope="session")
def gpus(request):
    """How many the tests use: at most two, and none in a rehearsal."""
    if request.config.getoption("--rehearse"):
        return 0
    import torch

    if not torch.cuda.is_available():
        pytest.exit(f"These tests need a GPU, but torch {torch.__version__} finds none. Nothing was tested.", 1)
    return min(2, torch.cuda.device_count())


@pytest.fixture
def site(setup, gpus):
    setup.env = visible_gpus.share(os.environ) if gpus else {visible_gpus.CUDA: ""}
    setup.settings(f"""
        DEFAULT_ENVIRONMENT_KEEP.add("LD_LIBRARY_PATH")  # where some hosts have the driver

        def engine():
            from sisyphus.engines import LocalEngine
            return LocalEngine(cpus=4, gpus={gpus}, lock_gpus=True)
    """)
    return setup
