"""The tiers that this CPU can't run: NEON under qemu, and AVX-512 over portable intrinsics."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCE = HERE.parent.parent / "warmlm/kernels/src"
ARM = "aarch64-linux-gnu-g++"


def selftest(tmp_path, compiler, layer, flags, runner=()):
    sources = [
        HERE / "selftest.cpp",
        *(SOURCE / name for name in ("tier/tier.cpp", "ops.cpp", "pool.cpp", "weights.cpp")),
    ]
    common = [
        "-std=c++20",
        "-O1",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-static",
        "-pthread",
        f"-I{SOURCE}",
        f"-I{HERE}",
    ]
    names = ["-DWARMLM_TIER=tested", f'-DWARMLM_VECTOR_LAYER="{layer}"']
    subprocess.run([compiler, *common, *names, *flags, *sources, "-o", tmp_path / "selftest"], check=True)
    result = subprocess.run([*runner, tmp_path / "selftest"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require(present, packages):
    if not present and not os.environ.get("CI"):
        pytest.skip(f"needs Debian's {packages}")


@pytest.mark.parametrize(("cpu", "flags"), [("cortex-a76", ["-march=armv8.2-a+dotprod"]), ("cortex-a72", [])])
def test_neon_on_the_cores_of_raspberry_pi_5_and_4(tmp_path, cpu, flags):
    require(shutil.which(ARM) and shutil.which("qemu-aarch64"), "g++-aarch64-linux-gnu and qemu-user")
    assert selftest(tmp_path, ARM, "neon.h", flags, ["qemu-aarch64", "-cpu", cpu]).startswith("neon: ")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the emulation is built on AVX2")
def test_avx512(tmp_path):
    require(Path("/usr/include/simde").exists(), "libsimde-dev")
    flags = ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-fno-inline", "-Og"]  # inlining SIMDe takes minutes
    assert selftest(tmp_path, "g++", "avx512_emulated.h", flags).startswith("avx512: ")
