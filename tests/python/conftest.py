"""A test that is marked `any_device` has a second form, on CUDA tensors: `pytest -m cuda`."""

import pytest
import ranks
import torch


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("any_device"):
        # Counting devices does not start CUDA, which would not survive the forks.
        no_gpu = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="there is no GPU")
        cuda = pytest.param("cuda", marks=[pytest.mark.cuda, no_gpu])
        metafunc.parametrize("_device", ["cpu", cuda], indirect=True)


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    monkeypatch.setattr(ranks, "ON_CUDA", getattr(request, "param", "cpu") == "cuda")
