"""Check that merging three checkpoints of Llama-3.2-1B's shape streams, in memory and in time.

Usage: python .ci/check_streaming.py METHOD LAYERS...

The model has 16 layers. Its weights here are random, in bfloat16, and need up to 10 GB of disk.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from check_learning import report
from transformers import LlamaConfig, LlamaForCausalLM

from forkwise.merge.io.writer import SHARD_BYTES, write_weights

GIB = 2**30
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LARGEST = 2 * SHAPE["vocab_size"] * SHAPE["hidden_size"]
# The peak is read in the process itself: a child's own count starts from that of its parent.
COMMAND = """
import re
from forkwise.launch.cli import main
try:
    main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_chain(folder: Path, config: LlamaConfig) -> list[Path]:
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}

    def tensors(stage: int) -> Iterator[tuple[str, torch.Tensor]]:
        for number, (name, shape) in enumerate(shapes.items()):
            torch.manual_seed(number)
            weight = 0.02 * torch.randn(shape)
            for _ in range(stage):
                weight += 0.002 * torch.randn(shape)
            yield name, weight.bfloat16()

    for stage in range(3):
        config.save_pretrained(folder / str(stage))
        write_weights(tensors(stage), folder / str(stage))
    return [folder / str(stage) for stage in range(3)]


def measure(method: str, **shape: int) -> tuple[float, int]:
    """Seconds, and the most bytes in memory, mapped files included."""
    with TemporaryDirectory() as name:
        chain = write_chain(Path(name), LlamaConfig(**SHAPE | shape))
        options = ["--out", Path(name, "out"), "--method", method, "--device", "cpu"]
        os.sync()
        start = time.perf_counter()
        command = [sys.executable, "-c", COMMAND, "merge", *chain, *options]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return time.perf_counter() - start, 1024 * int(output.split()[-1])


def main(method: str, depths: list[int]) -> int:
    tiny = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    _, idle = measure(method, **tiny)
    print(f"a tiny model: {idle / GIB:.2f} GiB; the largest tensor: {LARGEST / GIB:.2f} GiB")
    seconds, peaks = [], []
    for layers in depths:
        took, peak = measure(method, num_hidden_layers=layers)
        print(f"{layers} layers: {took:.0f} s, {peak / GIB:.2f} GiB", flush=True)
        seconds.append(took)
        peaks.append(peak)
    goals = {
        "memory is a shard and four tensors at most": max(peaks) - idle <= SHARD_BYTES + 4 * LARGEST
    }
    slopes = [
        (t - seconds[0]) / (n - depths[0]) for t, n in zip(seconds[1:], depths[1:], strict=True)
    ]
    if slopes[1:]:
        print("seconds for each further layer:", *(f"{slope:.1f}" for slope in slopes))
        goals["time is linear in the layers, within 25%"] = max(slopes) <= 1.25 * min(slopes)
    return 0 if report(goals) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], [int(layers) for layers in sys.argv[2:]]))
