"""Every test that takes `device` runs on the CPU, and on the GPU where there is one."""

import pytest
import torch

import libmoe.torch

torch.set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes the device torch's default, and fails a test that leaves an index fault behind."""
    with torch.device(request.param):
        yield request.param
    libmoe.torch.synchronize(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
