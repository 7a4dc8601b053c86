"""Measure how a stage's peak memory grows with its traces, and how near the planner comes to it.

Each stage runs in a process of its own, on a random model. The figures go to results/memory.json.
"""

import json
import sys

from experiment import Figures, argument_parser, forkwise, use_one_thread, write_results
from transformers import AutoConfig

from forkwise.bench.peak import stage_peak
from forkwise.configs.schema import Config, GrpoStage, Lora, SftStage, Sharding, Stage, Threads
from forkwise.launch.planner.memory import plan_stage
from forkwise.launch.planner.search import GIB, this_device
from forkwise.launch.planner.sizes import sizes_of
from forkwise.models.shapes import SHAPES

SEED = 0  # the benchmark fixes its own seed
# Two steps of two micro-batches, since only then do gradients, moments and activations all exist.
SFT = SftStage("sft", steps=2, batch_size=2, micro_tokens=1)
GRPO = GrpoStage("grpo", steps=2, prompts=1, rollouts=2, kl=0.1, micro_tokens=1)
LLAMA = SHAPES["smollm2-135m"] | {"num_hidden_layers": 8}
QWEN = SHAPES["qwen3-1.7b"] | {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1536,
}
QWEN |= {"num_attention_heads": 4, "num_key_value_heads": 2}
UNTIED = SHAPES["qwen3-8b"] | {"num_hidden_layers": 3, "hidden_size": 1024, "vocab_size": 16384}
UNTIED |= {"intermediate_size": 3072, "num_attention_heads": 8, "num_key_value_heads": 2}


def planned_and_measured(shape: dict, stage: Stage, tokens: int, **settings: object) -> Figures:
    rules = Threads(max_tokens=tokens, max_total_tokens=tokens)
    config = Config(threads=rules, stages={stage.kind: stage}, **settings)
    sizes, peak = (
        sizes_of(AutoConfig.for_model(**shape)),
        stage_peak(shape, config, tokens, tight=True),
    )
    planned = plan_stage(config, stage, sizes, this_device(config)).per_device_bytes["total"]
    measured = peak.total - peak.idle
    return {
        "parameters": sizes.elements(),
        "tokens": tokens,
        "planned_gib": planned / GIB,
        "measured_gib": measured / GIB,
        "error": planned / measured - 1,
    }


def main() -> int:
    use_one_thread()
    peaks = json.loads(forkwise("bench", "memory", "--json"))["memory"]["details"]
    growth = {
        title: {"short": (short := peaks[f"{kind}_1000"]), "long": (long := peaks[f"{kind}_10000"])}
        | {"growth": long - short}
        for kind, title in {"sft": "SFT", "grpo": "GRPO with a KL term"}.items()
    }
    recompute = Sharding(recompute=True)
    plans = {
        "Llama, SFT": planned_and_measured(LLAMA, SFT, 2000),
        "Qwen3 with its vocabulary, GRPO with a KL term": planned_and_measured(QWEN, GRPO, 400),
        "Qwen3 with an untied head, SFT with recomputation": planned_and_measured(
            UNTIED, SFT, 2000, sharding=recompute
        ),
        "Llama, SFT with LoRA": planned_and_measured(LLAMA, SFT, 2000, lora=Lora(rank=16)),
    }
    goals = {
        "From 1,000 tokens to 10,000, the peak grows by at most 0.5 GiB.": all(
            row["growth"] <= 0.5 for row in growth.values()
        ),
        "The planner is within 10% of each measured peak.": all(
            abs(row["error"]) <= 0.1 for row in plans.values()
        ),
    }
    return write_results("memory", [SEED], {"growth": growth, "plans": plans}, goals)


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
