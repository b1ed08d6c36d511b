"""What one all-sum costs on MLX's ring. Run it once for each rank, with the same addresses.

taskset -c 1 python benchmarks/all_sum.py 1 127.0.0.1:9001 127.0.0.1:9002 &
taskset -c 0 python benchmarks/all_sum.py 0 127.0.0.1:9001 127.0.0.1:9002
"""

import argparse
import json
import os
import statistics
import tempfile
import time

import mlx.core as mx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rank")
    parser.add_argument("addresses", nargs="+")
    parser.add_argument("--width", type=int, default=2048, help="the model's hidden size")
    arguments = parser.parse_args()
    with tempfile.NamedTemporaryFile("w") as hosts:
        json.dump([[address] for address in arguments.addresses], hosts)
        hosts.flush()
        os.environ.update(MLX_RANK=arguments.rank, MLX_HOSTFILE=hosts.name)
        group = mx.distributed.init(strict=True, backend="ring")
    for rows in (1, 8, 64, 256):
        values, times = mx.ones((rows, arguments.width)), []
        for _ in range(200):
            started = time.perf_counter()
            mx.eval(mx.distributed.all_sum(values))
            times.append(1e6 * (time.perf_counter() - started))
        if group.rank() == 0:
            print(f"{rows} tokens: median {statistics.median(times):.0f} us, mean {statistics.mean(times[1:]):.0f} us")


if __name__ == "__main__":
    main()
