"""The tiers that this CPU can't run: NEON under qemu, and AVX-512 over portable intrinsics."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ARM_COMPILER = "aarch64-linux-gnu-g++"


def require(present, packages):
    if not present and not os.environ.get("CI"):
        pytest.skip(f"needs Debian's {packages}")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_selftest(folder, **variables):
    require(shutil.which("cmake"), "cmake")
    run("cmake", "-S", HERE, "-B", folder, *(f"-D{name}={value}" for name, value in variables.items()))
    run("cmake", "--build", folder, "--parallel", "2")
    return folder / "selftest"


@pytest.fixture(scope="module")
def arm_selftest(tmp_path_factory):
    """One build holds every Arm tier, and checks those that the emulated CPU has."""
    require(shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64"), "g++-aarch64-linux-gnu and qemu-user")
    return build_selftest(
        tmp_path_factory.mktemp("arm"),
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER=ARM_COMPILER,
        CMAKE_CXX_FLAGS="-O1",  # -O0 compiles in half the time, and then runs five times as long
        CMAKE_EXE_LINKER_FLAGS="-static",
    )


@pytest.mark.parametrize(
    ("cpu", "tier"), [("cortex-a72", "neon_plain"), ("cortex-a76", "neon_dot"), ("max", "neon_i8mm")]
)
def test_each_arm_core_gets_its_best_tier_and_computes_right(arm_selftest, cpu, tier):
    assert run("qemu-aarch64", "-cpu", cpu, arm_selftest).startswith(f"{tier}: ")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the emulation is built on AVX2")
def test_avx512_computes_right_over_portable_intrinsics(tmp_path):
    require(Path("/usr/include/simde").exists(), "libsimde-dev")
    assert run(build_selftest(tmp_path, EMULATE_AVX512="ON")).startswith("avx512: ")
