"""The benchmark's own logic, on the CPU. Peers that misbehave are stand-ins on PYTHONPATH."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOOLS = Path(__file__).parents[2] / "tools"
sys.path.insert(0, str(TOOLS))

from peerbench import cases, layer, timing  # noqa: E402
from peerbench.results import Results  # noqa: E402
from peerbench.tables import markdown  # noqa: E402
from peerbench.trial import WrongResultError, judge  # noqa: E402

STAND_INS = {
    "flag_gems/fused/topk_softmax.py": "def topk_softmax(*tensors):\n    tensors[1].zero_()",
    "transformer_engine/pytorch/triton/permutation.py": "import os\nos._exit(7)",
    "megablocks/backend/kernels.py": "def __getattr__(name):\n    raise OSError('no driver')",
    "sonicmoe/__init__.py": "import absent_dependency",
}


def peers(*arguments, path=None):
    search = os.pathsep.join(map(str, filter(None, [path, *sys.path])))
    return subprocess.run(
        [sys.executable, TOOLS / "peers.py", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": search},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    for name, source in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(source)
    names = ["FlagGems", "Transformer Engine", "MegaBlocks", "SonicMoE", "bare products"]
    done = peers(
        *("--device", "cpu", "--window", "1e-4", "--workers", "2", "-o", folder / "peers.json"),
        *("--suites", "rows", "training", "inference", "skew", "options", "--peers", *names),
        path=folder,
    )
    assert done.returncode == 0, done.stderr
    return folder / "peers.json", done.stdout


@pytest.mark.parametrize(
    ("peer", "status", "reason"),
    [
        ("libmoe", "ok", ""),
        ("libmoe.compat", "ok", ""),
        ("FlagGems", "wrong", "result 0 is off"),
        ("Transformer Engine", "failed", "ended with status 7"),
        ("MegaBlocks", "failed", "no driver"),
        ("SonicMoE", "missing", "absent_dependency"),
    ],
)
def test_only_right_results_are_timed(finished, peer, status, reason):
    results = [r for r in Results.read(finished[0]).results if r["peer"] == peer]
    assert {r["status"] for r in results} == {status}
    assert all(reason in r.get("reason", "") for r in results)
    assert all(("seconds" in r) == (status == "ok") for r in results)


def test_tables_and_charts_come_back_from_the_file(finished, tmp_path):
    shown = peers("--show", finished[0], "--charts", tmp_path)
    assert shown.stdout == finished[1]
    drawn = {chart.stem for chart in tmp_path.glob("*.svg")}
    assert drawn == {"rows", "training", "inference", "skew", "options"}


def test_rates_and_leads():
    results = Results("", "", {"device": "", "torch": ""})
    for peer, seconds in {"libmoe": 2e-3, "SonicMoE": 3e-3, "bare products": 1e-3}.items():
        times = {"forward": seconds, "backward": 2.5 * seconds}
        facts = {"status": "ok", "graph": True, "version": "", "note": "", "flops": 1.2e12}
        results.add(next(cases.training()), peer, {**facts, "seconds": times})
    assert "| 600 / 480 | 400 / 320 | 1200 / 960 | 1.50 / 1.50 |" in markdown(results)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_one_bad_row_is_wrong(value):
    expected = torch.randn(10000, 64)
    assert judge([expected.bfloat16()], [expected]) < 0.005
    with pytest.raises(WrongResultError):
        judge([expected.index_fill(0, torch.tensor(77), value)], [expected])


def test_a_rehearsal_decides_no_tuning():
    class Autotuner:
        def __init__(self):
            self.cache = {"shape": "chosen while rehearsing"}

    clock, tuner = timing.TuningClock(), Autotuner()
    clock.start_job(alone=True)
    assert not tuner.cache
    assert len(clock(list, warmup=5, rep=25, quantiles=(0.5, 0.2, 0.8))) == 3
    assert clock.configurations == 1


@pytest.mark.parametrize(
    "milliseconds",
    [[44, 44, 50, 50, 50], [50, 53, 57, 54, 50, 50, 50], [45, 55, 50] * 4],
    ids=["burst", "dip", "never steady"],
)
def test_only_the_sustained_clock_is_timed(monkeypatch, milliseconds):
    script = iter([[[time / 1e3]] for time in (60, *milliseconds)])
    monkeypatch.setattr(timing, "rounds", lambda *_: next(script))
    assert timing.steady_medians([list], 0.1) == [0.05]
    assert next(script, None) is None


def test_the_router_gives_the_loads_asked_for():
    loads = [7.5] + [56.5 / 63] * 63
    case = cases.Case("", "", "train", cases.Shape(8192, 128, 8, 64, 8), loads=tuple(loads))
    made = layer.make_layer(case, torch.device("cpu"))
    x = layer.make_tokens(made, layer.draw_ids(case, 8192, torch.device("cpu")))
    counts = layer.route(x, made.router, 8)[0].flatten().bincount()
    assert (counts / 1024).tolist() == pytest.approx(loads, abs=0.2)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--loads", {"short": [1, 2]}, "short must be 64 counts"),
        ("--loads", [1, 2], "must hold a JSON object"),
        ("--show", {"other": 1}, "is not a results file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, flag, content, message):
    (tmp_path / "bad.json").write_text(json.dumps(content))
    done = peers(flag, tmp_path / "bad.json")
    assert done.returncode == 2
    assert "bad.json" in done.stderr
    assert message in done.stderr
