"""Measure the memory and the time of merging three checkpoints of Llama-3.2-1B's shape.

The whole model has 16 layers. Its weights here are random, in bfloat16, and need up to 10 GB of
disk. The peak memory is read from Linux's /proc. The figures go to results/streaming.json.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from experiment import argument_parser, use_one_thread, write_results
from transformers import LlamaConfig, LlamaForCausalLM

from forkwise.storage.shards import SHARD_BYTES, write_weights

SEED = 0
GIB = 2**30
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LARGEST = 2 * SHAPE["vocab_size"] * SHAPE["hidden_size"]  # bytes of the embedding table
# The peak is read in the process itself: a child's own count starts from that of its parent.
COMMAND = """
import re
from forkwise.cli.main import main
try:
    main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_chain(folder: Path, config: LlamaConfig) -> list[Path]:
    """Write a base and two stages, each of which adds noise to the checkpoint before it."""
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}

    def tensors(stage: int) -> Iterator[tuple[str, torch.Tensor]]:
        for number, (name, shape) in enumerate(shapes.items()):
            torch.manual_seed(SEED + number)
            weight = 0.02 * torch.randn(shape)
            for _ in range(stage):
                weight += 0.002 * torch.randn(shape)
            yield name, weight.bfloat16()

    for stage in range(3):
        config.save_pretrained(folder / str(stage))
        write_weights(tensors(stage), folder / str(stage))
    return [folder / str(stage) for stage in range(3)]


def measure(method: str, **shape: int) -> tuple[float, int]:
    """Merge in a new process, and return its seconds and its peak bytes, mapped files included."""
    with TemporaryDirectory() as name:
        chain = write_chain(Path(name), LlamaConfig(**SHAPE | shape))
        options = ["--out", Path(name, "out"), "--method", method, "--device", "cpu"]
        os.sync()
        start = time.perf_counter()
        command = [sys.executable, "-c", COMMAND, "merge", *chain, *options]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return time.perf_counter() - start, 1024 * int(output.split()[-1])


def main(method: str, layers: list[int]) -> int:
    use_one_thread()
    depths = sorted(set(layers))
    tiny = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    idle_seconds, idle = measure(method, **tiny)
    table = {"None: a tiny model": {"seconds": idle_seconds, "peak_gib": idle / GIB}}
    seconds, peaks = [], []
    for depth in depths:
        took, peak = measure(method, num_hidden_layers=depth)
        print(f"{depth} layers: {took:.0f} s, {peak / GIB:.2f} GiB", flush=True)
        table[str(depth)] = {"seconds": took, "peak_gib": peak / GIB}
        seconds.append(took)
        peaks.append(peak)
    goals = {
        "Beyond a tiny model's peak, a merge holds at most one shard and four tensors.": (
            max(peaks) - idle <= SHARD_BYTES + 4 * LARGEST
        )
    }
    slopes = [
        (t - seconds[0]) / (n - depths[0]) for t, n in zip(seconds[1:], depths[1:], strict=True)
    ]
    if slopes[1:]:
        goals["The time is linear in the layers, within 25%."] = max(slopes) <= 1.25 * min(slopes)
    arguments = ["--method", method, "--layers", *map(str, depths)]
    return write_results("streaming", [SEED], {"layers": table}, goals, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--method", default="gcwm-protect")
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4, 16])
    sys.exit(main(**vars(parser.parse_args())))
