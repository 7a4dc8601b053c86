"""The peak memory of SFT and of GRPO with a KL term on long traces, against that on short ones.

The model is always tiny and has Qwen's vocabulary, so that logits or a dense mask would show.
"""

from forkwise.bench.peak import stage_peak
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, result
from forkwise.configs.schema import Config, GrpoStage, SftStage, Threads
from forkwise.models.shapes import SHAPES

SHAPE = SHAPES["tiny"] | {"vocab_size": SHAPES["qwen3-8b"]["vocab_size"]}
LENGTHS = (1_000, 10_000)
_STAGES = (
    SftStage("sft", steps=1, batch_size=1, micro_tokens=1),
    GrpoStage("grpo", steps=1, prompts=1, rollouts=2, kl=0.1, micro_tokens=1),
)


def measure(subject: Subject) -> Result:
    """Compare the peaks of the stage whose memory grows more."""
    peaks: dict[str, list[float]] = {}
    details = {}
    for stage in _STAGES:
        for tokens in LENGTHS:
            rules = Threads(max_tokens=tokens)
            config = Config(threads=rules, engine=subject.engine, stages={stage.kind: stage})
            details[f"{stage.kind}_{tokens}"] = peak = (
                stage_peak(SHAPE, config, tokens).total / 2**30
            )
            peaks.setdefault(stage.kind, []).append(peak)
            subject.progress(len(details), len(_STAGES) * len(LENGTHS))
    short, long = max(peaks.values(), key=lambda pair: pair[1] - pair[0])
    return result([long], [short], "GiB", costs=True, growth=long - short, **details)
