"""The models and conversations of the samples in tests/data/cache-format-1 and cache-format-1.1.

Commits 92f2fb3 and 2b642d3 wrote those samples. To write one again, run this with that commit first on the path:

    WARMLM_KERNELS=stock PYTHONPATH=CHECKOUT:tests python -P -m support.old_caches tests/data/cache-format-1 llama
"""

import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from support.tiny import write_model

# Each sample's architecture, its changes to the config, and its options.
SAMPLES = {
    "llama": ("llama", {}, {}),
    "lfm2": ("lfm2", {}, {}),
    "gemma3_text": ("gemma3_text", {}, {}),
    "ignored-window": ("gemma2", {"sliding_window": 8}, {}),
    "rounded": ("llama", {}, {"quantize": 4, "quantize_effort": "none"}),
    "calibrated": ("llama", {}, {"quantize": 4, "quantize_effort": "high"}),
    "kv-bits": ("llama", {"head_dim": 32}, {"kv_bits": 8}),
}
TURNS = (14, 24)


def _tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


# Their files start and end at the same positions, and the last branches off in the middle of one.
CONVERSATIONS = [_tokens(6, 0) + _tokens(18, seed) for seed in (1, 2)]
CONVERSATIONS.append(CONVERSATIONS[1][:17] + _tokens(7, 3))


def write_tiny(sample, seed=0, blob="weights"):
    """Write a sample's model as ./tiny. As in the Hub's cache, the name of its blob is its fingerprint."""
    architecture, config, _ = SAMPLES[sample]
    folder = Path("tiny")
    (folder / "blobs").mkdir(parents=True)
    write_model(folder, architecture, seed, "bfloat16", **config)
    (folder / "model.safetensors").rename(folder / "blobs" / blob)
    (folder / "model.safetensors").symlink_to(Path("blobs", blob))


def _write_sample(target, sample):
    import warmlm

    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        write_tiny(sample)
        with warmlm.Model("tiny", cache_dir="cache", draft="none", threads=1, **SAMPLES[sample][2]) as model:
            for end in TURNS:
                for tokens in CONVERSATIONS:
                    model.complete(tokens[:end], max_tokens=1)
        (folder,) = Path("cache").glob("kv1-*")
        shutil.copytree(folder, target / sample / folder.name)


if __name__ == "__main__":
    _target = Path(sys.argv[1]).absolute()
    for _sample in sys.argv[2:]:
        _write_sample(_target, _sample)
