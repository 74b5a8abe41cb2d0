"""What tools/host_time.py counts, with one round of one call."""

import importlib
import pkgutil
import sys
from pathlib import Path

import pytest

import libmoe.compat
import libmoe.torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))

import host_time
from width import Shape


@pytest.fixture
def counts(monkeypatch, capsys):
    """By function and pass: C calls, MiB, waits and the names of torch's kernels."""
    monkeypatch.setattr(host_time, "CALLS", 1)
    monkeypatch.setattr(host_time, "ROUNDS", 1)

    def run(shape, *only):
        host_time.report(Shape.parse(shape), only)
        rows = map(str.split, capsys.readouterr().out.splitlines()[2:])
        return {(row[0], row[1]): " ".join(row[5:]) for row in rows}

    return run


def test_every_public_function_is_measured(counts):
    public = {"torch.clone", *libmoe.torch.__all__} - {"Plan"}
    for _, module, _ in pkgutil.iter_modules(libmoe.compat.__path__):
        names = importlib.import_module(f"libmoe.compat.{module}").__all__
        public |= {f"{module}.{name}" for name in names if name != "ActivationType"}
    found = counts("9,16,8,4,2,int=i64,pad=8,transposed=1")
    assert {name for name, _ in found} == public
    assert {name for (name, _), row in found.items() if row.split()[2] != "0"} == {
        "megablocks.padded_gather"
    }
    for kind in ("inference", "forward", "backward"):
        assert found["layer", kind] == found["experts", kind] == "1 0.0 0"
        assert found["MoE", kind] == "1" + found["load_balancing_loss", kind][1:]


def test_copies_are_counted_with_their_size(counts):
    found = counts("1024,512,256,4,1,autocast=1,grad=expanded", "experts", "gather")
    assert found["experts", "forward"] == "1 3.0 0 _to_copy _to_copy"
    assert found["gather", "backward"] == "1 1.0 0 clone"


def test_an_unknown_option_is_refused(counts):
    with pytest.raises(SystemExit, match="grad=sideways"):
        counts("9,16,8,4,2,grad=sideways")
