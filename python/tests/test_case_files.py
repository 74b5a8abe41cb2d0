"""`moe run`, on files that the safetensors library writes."""

import json
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, TensorSpec, safe_open
from safetensors.torch import load_file, save_file

ROUTE = {"format": "moe-case-1", "kind": "route", "top_k": "2", "score": "softmax"}
LOGITS = torch.tensor([[0.0, 2.0, 1.0], [3.0, -1.0, 4.0]])
ANSWERED = {"logits": LOGITS, "expect.ids": torch.tensor([[1, 2], [2, 0]])}
SHAPES = [(), (0,), (3,), (2, 3), (1, 2, 3), (2, 1, 3, 1), (2, 0, 2**40, 1), (1,) * 20]
RECORDED = [
    "route T=5 E=4 K=2 +bias",
    "combine dtype=f32 T=5 H=3 E=4 L=3 K=2 +weights",
    "plan_chunks dtype=f32 T=6 H=3 E=4",
    "experts dtype=f32 T=5 H=3 I=7 E=4 K=2 +b1 +b2 ragged=1",
    "layer dtype=f32 T=5 H=3 I=7 E=4 K=2 +b1 +b2 +router_bias +bias",
]


def library_dtypes():
    """The library lists them when it is given another."""
    with pytest.raises(SafetensorError) as refusal:
        TensorSpec(dtype="none", shape=[], data_ptr=0, data_len=0)
    names = str(refusal.value).partition("Supported dtypes: ")[2].split(", ")
    assert len(names) >= 20
    return [getattr(torch, name) for name in names]


def noise(shape, dtype):
    raw = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
    return raw.view(dtype).reshape(shape) if len(raw) else torch.empty(shape, dtype=dtype)


@pytest.fixture
def moe(tmp_path, monkeypatch):
    """Runs the command in a new folder, with 1 GiB of memory."""
    if "MOE_LIBRARY" not in os.environ:
        pytest.skip("needs the moe command, from the build that MOE_LIBRARY names")
    command = Path(os.environ["MOE_LIBRARY"]).resolve().parents[1] / "bin/moe"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOE_BACKEND", "cpu")

    def run(*arguments):
        return subprocess.run(
            [command, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        )

    return run


def reports(moe, *paths):
    return json.loads(moe("run", "--json", *paths).stdout)["files"]


def save_route(tensors, path, **notes):
    save_file(tensors, path, {**ROUTE, "tolerance": "0", **notes})


def test_an_unknown_tensor_of_any_dtype_and_rank_is_named(moe):
    extras = {
        f"{dtype} {shape}": noise(shape, dtype)
        for dtype in library_dtypes()
        for shape in SHAPES
        if shape or dtype != torch.float4_e2m1fn_x2
    }
    for name, extra in extras.items():
        save_route(ANSWERED | {name: extra}, name)
    for name, report in zip(extras, reports(moe, *extras), strict=True):
        assert f"unknown tensor '{name}'" in report["message"]


@pytest.mark.parametrize("name", ["", "logits\0", 'é"\\\n😀', "n" * 5000], ids=len)
def test_a_strange_name_is_unknown(moe, name):
    save_route(ANSWERED | {name: LOGITS.clone()}, "case")
    assert "unknown tensor" in reports(moe, "case")[0]["message"]


def test_a_long_header_is_read(moe):
    save_route(ANSWERED, "case", origin="\0é" * 2**21)
    assert "(1 compared, error up to 0)" in moe("run", "case", "-o", "result").stdout
    result = load_file("result")
    assert result["ids"].tolist() == [[1, 2], [2, 0]]
    torch.testing.assert_close(result["weights"], LOGITS.softmax(1).topk(2).values)


def test_an_operand_of_any_dtype_runs_or_is_named(moe):
    dtypes = library_dtypes()
    for dtype in dtypes:
        logits = LOGITS.to(dtype) if dtype.itemsize > 1 else noise((2, 3), dtype)
        save_route(ANSWERED | {"logits": logits}, str(dtype))
    for dtype, report in zip(dtypes, reports(moe, *map(str, dtypes)), strict=True):
        if dtype.is_floating_point and dtype.itemsize > 1:
            assert report["status"] == "passed"
        else:
            assert re.search(r"logits'? has dtype", report["message"])


def test_an_input_of_the_wrong_rank_or_dtype_is_named(moe):
    os.mkdir("cases")
    assert moe("check", "--record", "cases", *RECORDED).returncode == 0
    cases = sorted(Path("cases").iterdir())
    assert len(cases) == len(RECORDED)
    spoiled = {}
    for case in cases:
        tensors, notes = load_file(case), safe_open(case, "pt").metadata()
        for name, right in tensors.items():
            if name.startswith("expect."):
                continue
            wrongs = [right.new_zeros((*right.shape, 1, 1, 1)[:rank]) for rank in range(5)]
            del wrongs[right.dim()]
            wrongs.append(right.to(torch.int16))
            if notes["kind"] != "chunks" or not right.is_floating_point():
                wrongs.append(right.int() if right.is_floating_point() else right.float())
            for wrong in wrongs:
                path = f"{notes['kind']} {name} {wrong.dtype} {wrong.dim()}"
                save_file(tensors | {name: wrong}, path, notes)
                spoiled[path] = name
    unnamed = {
        report["file"]: report.get("message")
        for report in reports(moe, *spoiled)
        if report["status"] != "error"
        or not re.search(rf"\b{spoiled[report['file']]}\b", report["message"])
    }
    assert unnamed == {}


@pytest.mark.parametrize(
    ("dtype", "megabytes", "cause"),
    [
        ("F32", 3000, "tensor 'logits' needs 3000000000 bytes"),
        ("F64", 3000, "tensor 'logits' needs 1500000000 bytes"),
        ("F32", 600, "cannot allocate 600000000 bytes"),
    ],
)
def test_a_file_too_large_for_memory_does_not_stop_the_others(moe, dtype, megabytes, cause):
    size = megabytes * 10**6
    shape = [size // (int(dtype[1:]) // 8) // 100, 100]
    logits = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": ROUTE, "logits": logits}).encode()
    Path("large").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("large", 8 + len(header) + size)
    assert safe_open("large", "numpy").get_slice("logits").get_shape() == shape
    save_route(ANSWERED, "small")
    large, small = reports(moe, "large", "small")
    assert cause in large["message"]
    assert small["status"] == "passed"
