"""Measure how much of a stage's update is left after its model is rounded to bfloat16.

The base is the `smoke` model, exported in bfloat16. It is trained further at the learning rates of
the `qwen3-8b` recipe. The figures go to results/rounding.json.
"""

import sys
from pathlib import Path

import torch
from experiment import Figures, argument_parser, forkwise, train, write_results
from safetensors.torch import load_file

SEED = 0
STEPS = 100
SHARED = [f"seed={SEED}", "wandb.mode=disabled"]
GRPO = [f"stages.grpo.steps={STEPS}", "stages.grpo.learning_rate=1e-6"]


def weights(model: Path) -> torch.Tensor:
    tensors = load_file(model / "model.safetensors")
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def rounding(start: Path, end: Path) -> Figures:
    """Compare the update between two models with the update between their rounded weights."""
    before, after = weights(start), weights(end)
    update, rounded = after - before, after.bfloat16().double() - before.bfloat16().double()
    return {
        "changed": float(rounded.count_nonzero() / update.count_nonzero()),
        "kept": float(rounded @ update / (update @ update)),
        "error": float((rounded - update).norm() / update.norm()),
    }


def main() -> int:
    first = train("smoke", "rounding/base", *SHARED)
    forkwise("export", first, "--dtype", "bfloat16")
    settings = [*SHARED, f"model.name={first / 'export'}", *GRPO]
    sft = [f"stages.sft.steps={STEPS}", "stages.sft.learning_rate=1e-5"]
    both = train("smoke", "rounding/both", *settings, *sft)
    no_sft = ["stages.sft.steps=1", "stages.sft.learning_rate=0"]
    alone = train("smoke", "rounding/grpo", *settings, *no_sft)
    after_sft = both / "stages/sft-merged/model"
    table = {
        "SFT at 1e-5": rounding(both / "initial", after_sft),
        "GRPO at 1e-6, after that SFT": rounding(after_sft, both / "model"),
        "GRPO at 1e-6, straight from the base": rounding(alone / "initial", alone / "model"),
    }
    return write_results("rounding", [SEED], {"updates": table}, {})


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
