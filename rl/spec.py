"""Everything that one rank needs in order to train one stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from forkwise.configs import schema
from forkwise.data.problems import Problem
from forkwise.data.trace import Trace
from forkwise.rl.samples import SampleStore

Log = Callable[[int, dict[str, float]], None]  # takes a step and its metrics
_SHARED = ("seed", "threads", "latency", "reward", "engine", "lora", "vllm", "sharding", "eval")


@dataclass(frozen=True)
class Checkpointing:
    checkpoints: Path
    minutes: float  # between two checkpoints
    stop: Path  # once this file exists, the stage saves a checkpoint and pauses
    data: str  # the digest of the stage's problems
    keep_last: bool = False  # also save one after the last step, from which the stage can go on


@dataclass(frozen=True)
class StageSpec:
    name: str
    stage: schema.Stage
    tasks: Sequence[schema.TaskConfig]
    seed: int
    threads: schema.Threads
    latency: schema.Latency
    reward: schema.Reward
    engine: schema.Engine
    lora: schema.Lora
    vllm: schema.Vllm
    sharding: schema.Sharding
    eval: schema.Eval
    world_size: int
    uses_deepspeed: bool
    start: Path  # the model folder that is trained
    out: Path  # the folder for the result
    # A run gives these as the sequences of `data/stored.py`, which reach a rank as a path.
    traces: Sequence[Trace] = ()  # for SFT
    problems: Sequence[Problem] = ()  # for GRPO
    validation: Sequence[Sequence[Problem]] = ()  # of each task, for `eval_every`
    # If its steps were raised: each earlier `steps`, the step reached, and the rows of data then.
    segments: Sequence[tuple[int, int, int | None]] = ()
    reference: Path | None = None  # the model that the KL is measured to, if that is not `start`
    checkpointing: Checkpointing | None = None
    samples: SampleStore | None = None

    @classmethod
    def of(cls, config: schema.Config, name: str, start: Path, out: Path, **data: Any) -> Self:
        """Pick the settings of the stage `name` out of a run's. `data` are the last fields."""
        return cls(
            name=name,
            stage=config.stages[name],
            tasks=[*config.tasks_of(name).values()],
            world_size=config.launch.ranks,
            uses_deepspeed=config.uses_deepspeed(),
            start=start,
            out=out,
            **{key: getattr(config, key) for key in _SHARED},
            **data,
        )

    def needs_reference(self) -> bool:
        """Whether a second model holds the first weights. LoRA has them under its adapters."""
        return bool(getattr(self.stage, "kl", 0)) and not self.lora.rank
