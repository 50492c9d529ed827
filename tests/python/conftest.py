"""Gives each test a form for each device that it runs on: `pytest -m cuda`, or `-m sim`."""

import os

import pytest
import ranks
import torch

# Counting devices does not start CUDA, which would not survive the forks.
NO_GPU = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="there is no GPU")
NO_SIMULATOR = pytest.mark.skipif(
    "GRADSYNC_SIM_LIBRARY" not in os.environ, reason="accelerator/run.sh builds the device"
)
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, NO_GPU])
SIM = pytest.param("sim", marks=[pytest.mark.sim, NO_SIMULATOR])


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if test.get_closest_marker("any_device"):
        metafunc.parametrize("_device", ["cpu", CUDA, SIM], indirect=True)
    elif test.get_closest_marker("any_accelerator"):
        metafunc.parametrize("_device", [CUDA, SIM], indirect=True)
    elif test.path.parent.name == "accelerator":
        metafunc.parametrize("_device", [SIM], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """GRADSYNC_TEST_SHARD=1/4 keeps the second of each four tests."""
    index, count = map(int, os.environ.get("GRADSYNC_TEST_SHARD", "0/1").split("/"))
    items[:] = items[index::count]


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    monkeypatch.setattr(ranks, "DEVICE", getattr(request, "param", "cpu"))
