"""The floors of tools/width.py, from a run on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WIDTH = Path(__file__).parents[2] / "tools/width.py"


def floors(*arguments):
    if "MOE_LIBRARY" not in os.environ:
        pytest.skip("needs the moe command, from the build that MOE_LIBRARY names")
    command = Path(os.environ["MOE_LIBRARY"]).resolve().parents[1] / "bin/moe"
    output = subprocess.check_output(
        [sys.executable, WIDTH, "--moe", command, "--window", "0", *arguments],
        env={**os.environ, "MOE_BACKEND": "cpu"},
        text=True,
    )
    return {words[4]: float(words[1]) for words in map(str.split, output.splitlines()[1:-1])}


def test_a_floor_is_the_bytes_or_the_arithmetic_and_the_launches():
    found = floors("1000,256,250,1,1,dtype=f32", "--only", "act", "down")
    assert found["act"] == pytest.approx(1000 * 3 * 250 * 4 / 3e6 + 3, abs=0.05)
    assert found["down"] == pytest.approx(2 * 1000 * 256 * 250 / 60e6 + 6, abs=0.05)


def test_every_case_is_timed_and_a_recipe_adds_its_kernels():
    found = floors("9,16,8,4,2")
    assert len(found) == 30
    parts = ("plan", "up", "down", "combine")
    assert found["experts"] == pytest.approx(sum(map(found.get, parts)), abs=0.2)
