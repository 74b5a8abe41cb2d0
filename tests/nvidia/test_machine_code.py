"""No instruction of the built cuda plugin touches a register that a running wgmma holds.

ptxas is meant to see to that, but has let the next words overwrite those of a running one. The
stand-in runs the source, and cannot show it.
"""

import os
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest

INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?([A-Z]\S*?)(?: (.*?))? ?;")
WRITTEN = re.compile(r"(?:P\w, )?R(\d+)")
REGISTERS = 256


class Instruction(NamedTuple):
    address: str
    guard: str
    name: str
    operands: str

    def registers(self):
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]

    def holds(self):
        """For a wgmma, a bit for each register of its sums, and above those for A's words."""
        sums, *others = self.registers()
        count = int(self.name.split("x")[1]) // 2
        words = sum(0b1111 << first for first in others if first != sums)
        return (1 << count) - 1 << sums | words << REGISTERS

    def disturbs(self):
        """Likewise. A wider operand is aligned, so its first register stands for all."""
        written = WRITTEN.match(self.operands)
        named = sum(1 << number for number in set(self.registers()))
        return named | (1 << REGISTERS + int(written[1]) if written else 0)


class Running(NamedTuple):
    """What the wgmmas hold that are not yet in a group, in the last group, and in older ones."""

    loose: int = 0
    last: int = 0
    older: int = 0

    def after(self, instruction):
        loose, last, older = self
        if instruction.name.startswith("HGMMA"):
            loose |= instruction.holds()
            if instruction.operands.endswith("gsb0"):
                return Running(0, loose, last | older)
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            left = int(instruction.operands.split()[-1], 16)
            return Running(loose, last * (left > 0), older * (left > 1))
        return Running(loose, last, older)


def successors(code, at):
    _, guard, name, operands = code[at]
    if name.startswith("BRA"):
        *conditions, target = operands.split(", ")
        yield int(target, 16) // 16
        if name == "BRA" and not guard and not conditions:
            return
    if at + 1 < len(code) and (name != "EXIT" or guard or operands):
        yield at + 1


def hazards(listing):
    """Follows every path, whether or not it can be taken. A jump that it cannot follow counts."""
    code = [Instruction(*parts) for parts in INSTRUCTION.findall(listing)]
    before = [Running()] * len(code)
    pending = [at for at, each in enumerate(code) if each.name.startswith("HGMMA")]
    while pending:
        at = pending.pop()
        running = before[at].after(code[at])
        for then in successors(code, at):
            joined = Running(*(a | b for a, b in zip(before[then], running, strict=True)))
            if joined != before[then]:
                before[then] = joined
                pending.append(then)
    return [
        f"{each.address}: {each.name} {each.operands}"
        for each, (loose, last, older) in zip(code, before, strict=True)
        if (held := loose | last | older)
        and not each.name.startswith("HGMMA")
        and (held & each.disturbs() or each.name.startswith(("BRX", "CALL", "RET")))
    ]


FROM_WORDS = "HGMMA.64x32x16.F32 R56, R120, gdesc[UR12].tnspB, R56, gsb0"
OTHER = "HGMMA.64x16x16.F32 R8, gdesc[UR4], R8, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x"


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ([FROM_WORDS, "PRMT R123, R1, 0x5410, R2"], [1]),
        ([FROM_WORDS, "SHFL.IDX PT, R120, R1, RZ, 0x1f"], [1]),
        ([FROM_WORDS, "PRMT R124, R123, 0x5410, R72"], []),
        ([FROM_WORDS, "STS [R1], R71"], [1]),
        ([FROM_WORDS, WAIT + "0", "STS [R1], R71"], []),
        ([FROM_WORDS, OTHER, WAIT + "1", "MOV R56, RZ", "MOV R8, RZ"], [4]),
        ([FROM_WORDS, "@P0 BRA 0x30", WAIT + "0", "MOV R56, RZ"], [3]),
        (["LDSM.16.MT88.4 R120, [R1]", FROM_WORDS, "@P0 BRA 0x0", WAIT + "0"], [0]),
        ([FROM_WORDS, "BRA 0x30", "MOV R56, RZ", "EXIT", "MOV R56, RZ"], []),
        ([FROM_WORDS, "BRX R2 -0x20"], [1]),
    ],
)
def test_planted_hazards_are_found(lines, wanted):
    listing = "\n".join(f"/*{16 * at:04x}*/ {line} ;" for at, line in enumerate(lines))
    assert hazards(listing) == [f"{16 * at:04x}: {lines[at]}" for at in wanted]


def test_nothing_touches_the_registers_of_a_running_wgmma():
    plugin = Path(os.environ.get("MOE_LIBRARY", "")).parent / "moe/moe_backend_cuda.so"
    if not plugin.exists():
        pytest.skip("needs the cuda plugin, from the build that MOE_LIBRARY names")
    tool = metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump")
    dump = subprocess.check_output([tool, "-sass", "-arch", "sm_90a", plugin], text=True)
    kernels = [text for text in dump.split("Function : ") if "HGMMA" in text]
    assert kernels
    assert {text.split()[0]: found for text in kernels if (found := hazards(text))} == {}
