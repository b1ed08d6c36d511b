"""Hooks into MLX reach the thread that asks for them, and no other."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from warmlm.kernels import hooks


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_only_this_thread_runs_compiled_functions_as_plain_python():
    calls = []

    @mx.compile
    def identity(x):
        calls.append(x.shape)
        return x

    def count_calls():
        calls.clear()
        for _ in range(3):
            identity(mx.array(0))
        return len(calls)

    with hooks.uncompiled():
        assert count_calls() == 3
        assert on_another_thread(count_calls) == 1  # it is traced once
    assert count_calls() == 1


def test_other_transforms_work_while_nothing_is_compiled():
    with hooks.uncompiled():
        assert mx.grad(lambda x: x * x)(mx.array(3.0)).item() == 6
        assert mx.vmap(mx.sum)(mx.ones((2, 3))).tolist() == [3, 3]


def test_an_override_leaves_other_threads_and_later_calls_alone():
    def norm():
        return round(mx.fast.rms_norm(mx.ones((1,)), None, 0).item())

    with hooks.overriding({"rms_norm": lambda *_: mx.array(7)}):
        assert (norm(), on_another_thread(norm)) == (7, 1)
    assert norm() == 1


IMPORTING_MEANWHILE = """
import gc, sys
from warmlm.kernels import hooks
gc.callbacks.append(lambda *_: sys.modules.setdefault(f"another_{len(sys.modules)}", sys))
pairs = [(n, n) for n in range(5000)]  # uses up the spare tuples, which start no collection
gc.set_threshold(1)
with hooks.overriding({"rope": print}):
    gc.callbacks.clear()
"""


def test_the_hooks_are_installed_while_another_thread_imports():
    """Another thread can run whenever garbage is collected, so here each collection adds a module."""
    result = subprocess.run([sys.executable, "-c", IMPORTING_MEANWHILE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


ON_A_GPU = """
import mlx.core as mx
from warmlm.kernels import hooks
def functions():
    return mx.fast.scaled_dot_product_attention, mx.fast.rms_norm, mx.fast.rope, type(mx.compile(abs)).__call__
before = functions()
with hooks.building(mx.Device(mx.gpu), {hooks.ATTENTION: print}):
    print([old is new for old, new in zip(before, functions())])
"""


def test_a_back_end_hooks_only_the_functions_that_it_overrides():
    result = subprocess.run([sys.executable, "-c", ON_A_GPU], capture_output=True, text=True)
    assert result.stdout == "[False, True, True, True]\n", result.stderr
