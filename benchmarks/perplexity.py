"""Perplexity on our kernels, beside stock MLX in f32 on the same weights. The text is from Python's own manual."""

import argparse
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm import machine
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import choose_backend, native
from warmlm.models.hub import find_folder
from warmlm.models.load import build_model
from warmlm.models.tokenizer import load_vocabulary
from warmlm.settings import Settings


def perplexity(logits: mx.array, tokens: list[int]) -> float:
    return float(np.exp(nn.losses.cross_entropy(logits[:-1], mx.array(tokens[1:]), reduction="mean").item()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    folder = find_folder(arguments.model)
    vocabulary = load_vocabulary(folder, folder, trust_remote_code=False)[0]
    tokens = vocabulary.encode(topics["objects"] + topics["execmodel"])[: arguments.tokens]
    native().set_threads(machine.cpu_count())
    print("| bits | ours | stock, f32 | ratio |")
    for bits in (4, 8, None):
        ours, stock = (build_model(arguments.model, folder, Settings(quantize=bits)) for _ in range(2))
        runner = PlanRunner(ours, choose_backend("cpu"))
        mine = perplexity(mx.array(runner.run([Span(runner.new_state(), tokens, len(tokens))])[0]), tokens)
        stock.set_dtype(mx.float32)
        reference = perplexity(stock(mx.array([tokens]))[0], tokens)
        print(f"| {bits or 16} | {mine:.3f} | {reference:.3f} | {mine / reference:.4f} |", flush=True)


if __name__ == "__main__":
    main()
