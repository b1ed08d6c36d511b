"""Makes a Python process take warmlm's branches for Metal and macOS, while MLX computes on its CPU.

Python runs this at start when this folder is on PYTHONPATH. It checks our code, and says nothing of Metal itself.
"""

import ctypes
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import mlx.core as mx

from warmlm import machine, upstream

WORKING_SET = int(os.environ["WARMLM_TEST_WORKING_SET"])
FOOTPRINT = 200 * 2**20


def report(name):
    return lambda value: print(f"{name}: {value}", file=sys.stderr, flush=True)


def proc_pid_rusage(process, flavor, info):
    info._obj[9] = FOOTPRINT
    return 0


mx.gpu = mx.cpu
mx.metal.is_available = lambda: True
mx.device_info = lambda: {"max_recommended_working_set_size": WORKING_SET, "device_name": "A stand-in"}
mx.set_wired_limit = report("wired")
mx.new_thread_unsafe_stream = mx.new_stream  # A GPU's stream works only on the thread that made it.

machine.sys = SimpleNamespace(platform="darwin")
machine._read = lambda path: ""  # There is no /proc.
libc = SimpleNamespace(proc_pid_rusage=proc_pid_rusage)  # and no malloc_trim
machine.ctypes = SimpleNamespace(CDLL=lambda name: libc, c_uint64=ctypes.c_uint64, byref=ctypes.byref)
del os.sched_getaffinity

upstream.import_mlx_lm()  # as a server does, before anything imports a part of mlx-lm
from warmlm.kernels import hooks  # noqa: E402

hooks.uncompiled = nullcontext  # mx.compile is on for a GPU.
