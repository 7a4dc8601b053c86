"""A whole GRPO step on sequential rollouts, against TRL's own trainer.

Both are made to sample the same tokens, and neither has a KL term, so their gradients must agree.
"""

import tempfile
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import LogitsProcessorList, PrinterCallback, TrainerCallback
from trl import GRPOTrainer

from forkwise.bench.replay import ForcedDecoder, Script
from forkwise.bench.stock import ForcedTokens
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, clock, compare_times
from forkwise.bench.train import gradient
from forkwise.bench.workload import GROUP
from forkwise.configs.schema import Config, GrpoStage, Reward, TaskConfig, Threads
from forkwise.data.problems import Problem
from forkwise.rl.distributed.zero import set_deepspeed_accelerator
from forkwise.rl.grpo import grpo_config
from forkwise.rl.order import step_indices
from forkwise.rl.spec import StageSpec
from forkwise.rl.train import build_trainer

_PROMPTS = 2
_SHORTEST, _LONGEST = 32, 96


class Parity:
    """A task on which about half of the rollouts are right, whatever the model."""

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> None:
        """Return no trace, since the task has no SFT stage."""

    def is_correct(self, response: str, problem: Problem | None = None) -> bool:
        return len(response.split()) % 2 == 0


def measure(subject: Subject) -> Result:
    set_deepspeed_accelerator()
    rng, words = Random(0), subject.words(tags=False)
    questions = [subject.text(subject.prompt_tokens, rng) for _ in range(_PROMPTS)]
    texts = [subject.text(rng.randint(_SHORTEST, _LONGEST), rng) for _ in range(_PROMPTS * GROUP)]
    rows = [(*words.encode(text), words.end) for text in texts]
    config = Config(
        task=TaskConfig(f"{__name__}:Parity"),
        engine=subject.engine,
        reward=Reward(latency_weight=0),
        stages={"grpo": GrpoStage("grpo", steps=1, prompts=_PROMPTS, rollouts=GROUP, kl=0)},
    )
    with tempfile.TemporaryDirectory() as scratch:
        problems = [Problem(question, "") for question in questions]
        start, out = Path(scratch, "start"), Path(scratch, "out")
        spec = StageSpec.of(config, "grpo", start, out, problems=problems)
        subject.weights.save_pretrained(start)
        words.tokenizer.save_pretrained(start)

        def decoder(*arguments: Any) -> ForcedDecoder:
            return ForcedDecoder(*arguments).follow(map(Script, rows))

        (indices,) = step_indices(spec)

        def baseline() -> tuple[float, Tensor]:
            model: Any = subject.stock(torch.float32)
            forcing = LogitsProcessorList([ForcedTokens(rows, words)])
            model.generate = partial(model.generate, logits_processor=forcing)
            arguments = grpo_config(
                spec,
                max_completion_length=_LONGEST + 1,
                per_device_train_batch_size=GROUP,
                gradient_accumulation_steps=_PROMPTS,
                bf16=subject.dtype == torch.bfloat16,
            )
            dataset = Dataset.from_dict({"prompt": [questions[index] for index in indices]})
            trl = GRPOTrainer(model, _reward, arguments, dataset, processing_class=words.tokenizer)
            return _step(trl)

        return compare_times(subject, lambda: _step(build_trainer(spec, decoder)), baseline)


def _reward(completions: list[str], **_: Any) -> Any:
    return [float(Parity().is_correct(completion)) for completion in completions]


def _step(trainer: Any) -> tuple[float, Tensor]:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer := _StepTimer())
    trainer.train()
    return timer.end - timer.start, timer.gradient


class _StepTimer(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = clock()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.gradient = gradient(kwargs["model"])

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.end = clock()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self.gradient *= max(kwargs["logs"].get("grad_norm", 1), 1)  # clipping hides a wrong scale
