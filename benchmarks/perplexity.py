"""How far quantised models are from the 16-bit one: perplexity, and KL divergence, on text from Python's manual.

python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 8 --also model-Q4_K_M.gguf
"""

import argparse
from dataclasses import replace
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
from mlx_lm.utils import dequantize_model
from numpy.typing import NDArray

from warmlm import machine
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.choose import choose_runner
from warmlm.kernels.backend import choose_backend, worker_threads
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.load import load_model
from warmlm.models.quantize.principal import directions_of
from warmlm.models.store.resolver import open_model
from warmlm.models.weights import bytes_of
from warmlm.settings import Settings

Floats = NDArray[np.float32]


def logprobs_of(settings: Settings, windows: list[list[int]], in_floats: bool = False) -> tuple[Floats, int]:
    """Return the log-probabilities of every token that could come next, and the bytes of the weights.

    With `in_floats`, the weights are dequantised, so that the activations are not rounded to int8.
    """
    model = load_model(open_model(settings), settings)
    nbytes = bytes_of(model) + sum(directions.nbytes for directions in directions_of(model).values())
    if in_floats:
        model.set_dtype(mx.float32)
        model = dequantize_model(model)
    runner = choose_runner(model, choose_backend(settings.device), kv_bits=settings.kv_bits)
    rows = []
    for window in windows:
        (logits,) = runner.run([Span(runner.new_state(), window[:-1], len(window) - 1)])
        shifted = np.array(logits)
        shifted -= shifted.max(axis=1, keepdims=True)
        rows.append(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
    return np.concatenate(rows), nbytes


def divergence_of(logprobs: Floats, reference: Floats) -> float:
    return float(np.mean([np.exp(right) @ (right - ours) for right, ours in zip(reference, logprobs, strict=True)]))


def perplexity_of(logprobs: Floats, targets: list[int]) -> float:
    return float(np.exp(-logprobs[np.arange(len(targets)), targets].mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="*", default=[4, 8], help="for --quantize")
    parser.add_argument("--also", nargs="*", default=[], help="other checkpoints of the same model, such as GGUF files")
    parser.add_argument("--kv-bits", type=int, nargs="*", default=[], help="each is tried with the 16-bit weights")
    parser.add_argument("--activations", action="store_true", help="also give what rounding them to int8 costs")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--window", type=int, default=512, help="tokens that are scored together, from no context")
    arguments = parser.parse_args()

    original = Settings(model=arguments.model, device="cpu")
    vocabulary = load_tokenizer(open_model(original), original).vocabulary
    tokens = vocabulary.encode(topics["objects"] + topics["execmodel"] + topics["types"])[: arguments.tokens]
    windows = [tokens[start : start + arguments.window] for start in range(0, len(tokens), arguments.window)]
    targets = [token for window in windows for token in window[1:]]
    candidates = {"16 bits": original}
    candidates |= {f"--quantize {bits}": replace(original, quantize=bits) for bits in arguments.bits}
    candidates |= {f"--kv-bits {bits}": replace(original, kv_bits=bits) for bits in arguments.kv_bits}
    candidates |= {name: replace(original, model=name) for name in arguments.also}

    print("| Weights | MB | KL | Perplexity |\n|---|---|---|---|")
    reference = None
    with worker_threads(machine.cpu_count()):
        for label, settings in candidates.items():
            logprobs, nbytes = logprobs_of(settings, windows)
            reference = logprobs if reference is None else reference
            divergence = divergence_of(logprobs, reference)
            perplexity = perplexity_of(logprobs, targets)
            print(f"| {label} | {nbytes / 1e6:.0f} | {divergence:.4f} | {perplexity:.3f} |", flush=True)
            if arguments.activations and settings.quantize:
                exact, _ = logprobs_of(settings, windows, in_floats=True)
                rise = perplexity / perplexity_of(exact, targets) - 1
                print(
                    f"| Its int8 activations alone | | {divergence_of(logprobs, exact):.4f} | {rise:+.2%} |", flush=True
                )


if __name__ == "__main__":
    main()
