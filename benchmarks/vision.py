"""The image encoder's time for one picture, on our kernels and on stock MLX, and how far their results differ."""

import argparse
import io
import time

import mlx.core as mx
import numpy as np
from PIL import Image

from warmlm import machine
from warmlm.kernels.backend import Backend, choose_backend, worker_threads
from warmlm.models.hub import find_folder
from warmlm.models.vision.model import ImageHalf, read_vision_model
from warmlm.models.vision.processor import Processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tiles", action="store_true", help="at full detail; stock MLX then takes very long")
    arguments = parser.parse_args()
    folder, file, results = find_folder(arguments.model), io.BytesIO(), []
    Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 100).save(file, "PNG")
    processor = Processor(folder, False, machine.usable_bytes())
    inputs = processor.inputs_for(processor.read(file.getvalue(), low_detail=not arguments.tiles))
    with worker_threads(machine.cpu_count()):
        for backend in (choose_backend("cpu"), Backend("stock", mx.Device(mx.cpu))):
            model = read_vision_model(folder, False)[0]
            # The features take the language model's type. On stock MLX, f32 also lets BLAS do the products.
            (model if backend.name == "stock" else model.language_model).set_dtype(mx.float32)
            work, started = ImageHalf(model, processor, backend).encode(inputs), time.perf_counter()
            try:
                while True:
                    next(work)
            except StopIteration as end:
                results.append((end.value, time.perf_counter() - started))
            print(f"{backend.name}: {results[-1][1]:.2f} s", flush=True)
    (ours, fast), (theirs, slow) = results
    print(f"{slow / fast:.0f}x; they differ by {np.abs(ours - theirs).max() / np.abs(theirs).max():.1e} of the largest")


if __name__ == "__main__":
    main()
