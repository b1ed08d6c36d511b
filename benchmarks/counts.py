"""Prints the operations, syncs and bytes copied for each decoded token on the GPU's code path, beside mlx-lm's.

It needs no GPU and no download: the models are tiny, with random weights. docs/mac.md explains the counts.
"""

import argparse
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=512, help="decoding steps that are counted")
    arguments = parser.parse_args()

    from support.counts import MODELS, count_mlx_lm, count_warmlm
    from support.tiny import write_model

    print("| Model | Streams | Ops: warmlm | mlx-lm | Syncs: warmlm | mlx-lm | Bytes copied: warmlm | mlx-lm |")
    print("|---" * 8 + "|")
    for kind, (family, config) in MODELS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = write_model(Path(name), family, **config)
            for streams in (1, 8):
                ours = count_warmlm(folder, streams, arguments.context, arguments.steps)
                theirs = count_mlx_lm(folder, streams, arguments.context, arguments.steps)
                pairs = zip(astuple(ours), astuple(theirs), (1, 3, 0), strict=True)
                cells = " | ".join(f"{own:.{digits}f} | {other:.{digits}f}" for own, other, digits in pairs)
                print(f"| {kind} | {streams} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
