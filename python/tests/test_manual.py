"""Runs the manual's Python and shell samples. tests/installed compiles those in C."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tiny_models import tiny_model

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
PRETRAINED = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Every shell sample runs to its end, with these replacements and no others.
STAND_INS = {
    # What needs a GPU, or is slow without one.
    r"(?<=[= ,])(cuda(:\d+)?|hip|opencl)\b": "cpu",
    r"(?<=[ ,])(sm90|portable)\b": "reference",
    r"--transport nccl": "--transport mpi",
    r"compute-sanitizer ": "",
    # What takes minutes.
    r"moe check(?![^#\n]*(--small|--random|'))": "moe check --small",
    r"--random \d+": "--random 20",
    r"--draw \d+": "9,16,8,4,2",
    r"(?<=host_time\.py )\S+": "9,16,8,4,2",
    r"moe bench": "moe bench --window 1",
    r"--shape \S+": "--shape 16,16,8,64,2",
    r"--model (\S+)": r"$(shape_for_models \1)",
    r"-max_total_time=\d+": "-runs=1000",
    r"RelWithDebInfo": "Debug",
    r"(?s)^tools/peers\.py.*\S": r"\g<0> --suites skew --device cpu --window 1e-4 --further-peers",
    # What CI does anyway: a whole build, and the tests.
    r"-B build(?= )": "-B build -DMOE_BACKENDS=cpu -DMOE_TRANSPORTS=OFF -DMOE_TOOLS=OFF",
    r"~/": '"$PREFIX"/',
    r"\bbuild/bin/": '"$BUILD"/bin/',
    r"(?m)^tools/(demo|test)\b": r"grep -qx \g<0> .ci/run",
    r"\bpytest\b": "pytest --collect-only python/tests/test_package.py",
    r"pip install": "pip install --dry-run --no-deps",
}
PRELUDE = """
set -euo pipefail
shape_for_models() {
  for name in ${1//,/ }; do grep -qw -- "$name" <(moe bench --help) || echo "--no-model-$name"; done
  echo --shape 16,16,8,64,2
}
"""
# Open MPI, as root, with more ranks than cores, and on this machine alone.
MPI = {
    **dict.fromkeys(("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM"), "1"),
    **dict.fromkeys(("MCA_rmaps_base_oversubscribe", "MCA_mpi_yield_when_idle"), "1"),
    "MCA_pml": "ob1",
    "MCA_btl": "self,vader",
    "MCA_btl_vader_single_copy_mechanism": "none",
    "MCA_oob_tcp_if_include": "lo",
}


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def save_tiny_pretrained_model(folder):
    """transformers takes a folder of the model's name in place of the download."""
    with torch.device("cpu"):
        tiny_model("granitemoe", "GraniteMoeForCausalLM").save_pretrained(folder / PRETRAINED)
    words = Tokenizer(models.WordLevel({"word": 3}, unk_token="word"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / PRETRAINED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_sample_is_of_a_kind_that_is_checked(page):
    openings = re.findall(r"(?m)^ *```(.*)", page.read_text())[::2]
    assert set(openings) <= {"c", "python", "sh", "text"}


# test_parallel.py runs the sample of clusters.md, on several ranks.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if samples(page, "python") and page.name != "clusters.md"],
    ids=lambda page: page.name,
)
def test_python_samples_run(device, page, tmp_path, monkeypatch):
    save_tiny_pretrained_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in samples(page, "python"):
        with torch.device("cpu" if PRETRAINED in sample else device):
            exec(sample, names)


@pytest.fixture
def shell(tmp_path):
    """Runs a script in a copy of the checkout, beside the files that the samples name."""
    if "MOE_LIBRARY" not in os.environ:
        pytest.skip("needs the moe command, from the build that MOE_LIBRARY names")
    library, checkout = Path(os.environ["MOE_LIBRARY"]).resolve(), tmp_path / "checkout"
    made = shutil.ignore_patterns("build*", ".git", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=made)
    build = library.parents[1]
    environment = os.environ | {f"OMPI_{name}": value for name, value in MPI.items()}
    environment |= {
        "PATH": f"{build / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "BUILD": str(build),
        "PREFIX": str(tmp_path / "prefix"),
        "PYTHONPATH": str(checkout / "python"),
        "MOE_LIBRARY": str(library),
        "MOE_BACKEND": "cpu",
        "CK_RUN_SUITE": "plans",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }

    def run(script):
        command = ["bash", "-c", PRELUDE + script]
        done = subprocess.run(
            command, cwd=checkout, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{script}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"

    save_tiny_pretrained_model(checkout)
    loads = list(range(32, 96))
    (checkout / "loads.json").write_text(json.dumps({"rising": loads}))
    (checkout / "counts.json").write_text(json.dumps({"c4": [loads, loads]}))
    run("moe check 'layer E=8' --record one; cp one/* CASE; cp CASE case.safetensors")
    return run


def test_shell_samples_run(shell):
    """In the order of the pages, since a later one may use what an earlier one installed."""
    for page in PAGES:
        for sample in samples(page, "sh"):
            for pattern, replacement in STAND_INS.items():
                sample = re.sub(pattern, replacement, sample)
            shell(sample)
