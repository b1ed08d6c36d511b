"""Serves the real model from an emulated Arm Python, on each NEON variant. .ci/arm runs it.

The arguments are that Python, and any other models to try.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from mlx_lm import convert
from support.servers import REAL_MODEL, as_process, user

CORES = {"neon_plain": "cortex-a72", "neon_dot": "cortex-a76", "neon_i8mm": "max,sve=off,pauth=off"}
VARIANT = "from warmlm.kernels.backend import choose_backend; print(choose_backend('cpu').tier.variant)"

arm_python, *others = sys.argv[1:]


def reply_of(model: str | Path, core: str, cache: str) -> dict:
    in_place_of_ours = ["sh", "-c", f'shift; exec "{arm_python}" "$@"', "-"]
    flags = ["--cache-dir", cache, "--cache-disk", "0"]
    with as_process(model, *flags, prefix=in_place_of_ours, QEMU_CPU=core) as client:
        health = client.get("/health")
        assert (health["kernels"], health["runner"]) == ("neon", "plan"), client.log()
        messages = [{"role": "system", "content": "Be brief."}, user("The capital of France?")]
        # Emulated floats are slow, and this client waits ten minutes.
        reply = client.openai.chat.completions.create(
            model="any", messages=messages, max_tokens=8, temperature=0, logprobs=True
        )
        return reply.choices[0].model_dump()


for variant, core in CORES.items():
    chosen = subprocess.check_output(["env", f"QEMU_CPU={core}", arm_python, "-c", VARIANT], text=True)
    assert chosen.strip() == variant, chosen

with tempfile.TemporaryDirectory() as folder:
    quantised = Path(folder, "4-bit")
    convert(REAL_MODEL, str(quantised), quantize=True, q_group_size=32)
    for model in (*others, quantised, REAL_MODEL):
        replies = []
        for variant, core in CORES.items():
            replies.append(reply_of(model, core, f"{folder}/cache"))
            text = replies[-1]["message"]["content"]
            print(f"{model} on {variant}: {text!r}", flush=True)
            assert "Paris" in text
            assert replies[-1] == replies[0], "the variants must give the same log-probabilities"
