"""Estimates the cycles that the Arm matrix kernels take, with no Arm CPU.

    python benchmarks/arm_cycles.py [--mca llvm-mca-22]

qemu lists each instruction that one panel's product executes, and llvm-mca runs that list through its model of a core.
The model has no caches and no branch misses. It needs Debian's g++-aarch64-linux-gnu, qemu-user and llvm-22.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "warmlm/kernels/src"
FORMATS = ("q4_0", "q8_0", "q4_k", "q6_k")
PANEL_ROWS = 16
SHAPES = {"decode": (1, 2048), "prefill": (96, 2048)}  # input rows and columns


@dataclass(frozen=True)
class Core:
    model: str  # LLVM's name
    unit: str  # a pipeline of that model. LLVM silently uses another core's model where it has none.
    march: str  # as tiers.cmake has it


# LLVM schedules `cortex-a76` as a Cortex-A57. The Neoverse N1 is the A76's server version, and has a model.
CORES = {
    "cortex-a76": Core("neoverse-n1", "N1UnitV0", "armv8.2-a+dotprod"),
    "neoverse-v1": Core("neoverse-v1", "V1UnitV0", "armv8.2-a+dotprod+i8mm"),
}


def output_of(*command: object, given: str | None = None) -> str:
    return subprocess.run([*map(str, command)], input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def build(core: Core, program: Path) -> None:
    flags = ["-std=c++20", "-O3", f"-march={core.march}", "-fno-schedule-insns"]
    flags += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
    linking = ["-static", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    sources = [Path(__file__).with_suffix(".cpp"), SOURCES / "weights/pack.cpp"]
    layer = '-DWARMLM_VECTOR_LAYER="neon.h"'
    output_of("aarch64-linux-gnu-g++", *flags, *linking, layer, f"-I{SOURCES}", *sources, "-o", program)


def disassemble(program: Path) -> dict[int, str]:
    """Return the instruction at each address. All branches go to one label, since a trace is already in order."""
    instructions = {}
    listing = output_of("aarch64-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", program)
    for address, text in re.findall(r"^ +([0-9a-f]+):\t(.*)", listing, re.MULTILINE):
        text = re.sub(r"[0-9a-f]+ <.*", "start", text).replace("ret", "br\tx30")
        instructions[int(address, 16)] = re.sub(r"^bl(r?)\t", r"b\1\t", text)  # llvm-mca charges 100 cycles for a call
    return instructions


def trace(program: Path, *arguments: object) -> list[int]:
    """Return the address of each instruction that the program executes between its two calls of `mark`."""
    with tempfile.NamedTemporaryFile("r") as log:
        output_of(
            "qemu-aarch64", "-cpu", "max", "-singlestep", "-d", "exec,nochain", "-D", log.name, program, *arguments
        )
        _, marked, _ = log.read().split(" mark\n")
    return [int(address, 16) for address in re.findall(r"\[\w+/(\w+)/", marked)]


def cycles(instructions: list[str], core: Core, mca: str) -> int:
    options = ["-mtriple=aarch64", f"-mcpu={core.model}", "-iterations=1", "-all-views=false", "-summary-view"]
    if core.unit not in output_of(mca, *options[:2], given="nop"):
        raise SystemExit(f"{mca} has no model of {core.model}; use a later LLVM")
    report = output_of(mca, *options, given="\n".join(["start:", *instructions]))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca-22")
    mca = parser.parse_args().mca
    print("Cycles for 1,000 weights, for each input row")
    for name, core in CORES.items():
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "panel")
            build(core, program)
            instructions = disassemble(program)
            for mode in FORMATS:
                for phase, (rows, columns) in SHAPES.items():
                    executed = [instructions[address] for address in trace(program, mode, rows, columns)]
                    each = 1000 * cycles(executed, core, mca) / (rows * columns * PANEL_ROWS)
                    print(f"{name:12} {mode} {phase:8} {each:6.1f}", flush=True)


if __name__ == "__main__":
    main()
