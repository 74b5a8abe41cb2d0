"""The wheel."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

FIRST_PROGRAM = """
import importlib.metadata, torch, libmoe.torch
assert libmoe.__version__ == importlib.metadata.version("libmoe")
tensors = map(torch.ones, [(1, 2), (1, 2), (1, 2, 2), (1, 2, 1)])
out, _, _ = libmoe.torch.layer(*tensors, top_k=1, activation="relu")
print(libmoe.__file__, out.tolist())
"""


def test_pip_builds_a_package_that_runs_outside_the_checkout(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "MOE_LIBRARY"}
    environment |= {"MOE_BACKENDS": "cpu", "PYTHONPATH": str(tmp_path)}
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, ROOT]
    subprocess.run([sys.executable, *install], env=environment, check=True)
    command = [sys.executable, "-c", FIRST_PROGRAM]
    printed = subprocess.check_output(command, env=environment, cwd="/", text=True)
    assert printed == f"{tmp_path}/libmoe/__init__.py [[4.0, 4.0]]\n"
