"""Small shapes for the CPU, and for the GPU also those of another library's own test suite."""

import pytest


def on_devices(name, small, upstream):
    """Parametrizes a test with the device and one more argument."""
    cases = [("cpu", value) for value in small]
    cases += [pytest.param("cuda", value, marks=pytest.mark.gpu) for value in (*small, *upstream)]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"], ids=str)
