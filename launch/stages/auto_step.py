"""Choosing a merge's `step: auto` on validation data: keep the stage's gain, and forget least."""

import logging
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from forkwise.configs.schema import Config, SftStage
from forkwise.console import console
from forkwise.data.problems import Problem
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status, Tag
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.evaluate import evaluate
from forkwise.evals.likelihood import text_loss, trace_loss
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.merging.check import FORKS_KEPT, SLACK
from forkwise.merge.step_search import choose_step
from forkwise.models.precision import release_device
from forkwise.tasks.held_out import ProblemSet, TextSet
from forkwise.tasks.synthesis.synthesize import synthesize

# The share of SFT's fork rate to keep: GRPO needs some forks to explore, and not that exact rate.
_ROUNDING = 1e-9
_METRICS: dict[str, Callable[[Rollout], float]] = {
    "accuracy": lambda r: bool(r.correct),
    "latency": lambda r: r.response.latency,
    "forks": lambda r: bool(r.response.widths) and r.response.status is Status.COMPLETE,
}

_log = logging.getLogger(__name__)

Candidate = Path | float  # a model folder, or the step at which to merge


def retained_measures(config: Config, stage: str, inputs: Inputs) -> list[str]:
    """List the metrics to retain: each retention set's, and each task's once there are several."""
    names = list(config.stages)
    tasks = {label: None for name in names[: names.index(stage) + 1] for label in inputs.own[name]}
    return [
        f"{'loss' if isinstance(inputs.held_out[label], TextSet) else 'accuracy'}/{label}"
        for label in [*config.retention, *(tasks if len(tasks) > 1 else ())]
    ]


class StepSearch:
    def __init__(
        self, config: Config, stage: str, inputs: Inputs, load: Callable[[Candidate], Reasoner]
    ) -> None:
        self._config, self._stage, self._inputs = config, stage, inputs
        self._open = load
        self._loaded: dict[Candidate, Reasoner] = {}  # holds at most one model
        self._answers: dict[tuple[Candidate, str, bool], list[Rollout]] = {}
        rng, rules = Random(f"{config.seed}/{stage}/validation"), config.threads
        self._traces: list[Problem] = []
        if isinstance(settings := config.stages[stage], SftStage):
            for own in inputs.own[stage].values():
                made = synthesize(own.task, own.validation, settings.spawn_share, rules, rng)
                self._traces += made.traces

    def choose(self, start: Path, end: Path) -> tuple[float, dict[str, Any]]:
        """Choose the step for the stage trained from `start` to `end`, and return the evidence."""
        floors = self._floors(start, end)
        choice = choose_step(
            self._config.merge.auto.steps,
            lambda step, name: _signed(name, self._measure(step, name)),
            retained_measures(self._config, self._stage, self._inputs),
            {name: _signed(name, floor) for name, floor in floors.items()},
        )
        if choice.missed:
            _log.warning(
                "%s: no step of merge.auto.steps keeps the stage's %s; %g comes nearest.",
                *(self._stage, choice.missed, choice.step),
            )
        tried = [
            {"step": step, **{name: _signed(name, value) for name, value in scores.items()}}
            for step, scores in choice.scores.items()
        ]
        return choice.step, {"limits": floors, "missed": choice.missed, "tried": tried}

    def _floors(self, start: Path, end: Path) -> dict[str, float]:
        """Set the limits that keep the stage's gain. Accuracy alone may be 100% beforehand."""
        auto, sft = self._config.merge.auto, isinstance(self._config.stages[self._stage], SftStage)
        floors = {}
        if auto.keep and (self._traces or not sft):
            metric = "loss" if sft else "latency"
            before, after = self._measure(start, metric), self._measure(end, metric)
            floors[metric] = after + max((1 - auto.keep) * (before - after), SLACK * after)
        if (floor := self._measure(end, "accuracy") - auto.accuracy_drop - _ROUNDING) > 0:
            floors["accuracy"] = floor
        if sft and self._may_fork() and (rate := self._measure(end, "forks")):
            floors["forks"] = FORKS_KEPT * rate
        return floors

    def _may_fork(self) -> bool:
        traces = self._inputs.train[self._stage]
        return any(Tag.THREAD in problem.text or not problem.text for problem in traces)

    def _measure(self, model: Candidate, name: str) -> float:
        """Measure a metric named `kind/label`, or just `kind` for the stage's own tasks."""
        kind, _, label = name.partition("/")
        labels = [label] if label else self._inputs.own[self._stage]
        if kind != "loss":
            rollouts = [r for each in labels for r in self._rollouts(model, each, kind == "forks")]
            value = fmean(map(_METRICS[kind], rollouts))
        elif isinstance(texts := self._inputs.held_out.get(label), TextSet):
            value = text_loss(self._load(model), texts.validation)
        else:
            value = trace_loss(self._load(model), self._traces)
        if not isinstance(model, Path):
            console.print(f"{self._stage} at a step of {model:g}: {name} {value:.4g}")
        return value

    def _rollouts(self, model: Candidate, label: str, sampled: bool) -> list[Rollout]:
        held_out = self._inputs.held_out[label]
        assert isinstance(held_out, ProblemSet)
        if (key := (model, label, sampled)) not in self._answers:
            self._answers[key] = evaluate(
                self._load(model),
                held_out.task,
                held_out.validation,
                batch_size=self._config.eval.batch_size,
                temperature=float(sampled),
            )
        return self._answers[key]

    def _load(self, model: Candidate) -> Reasoner:
        if model not in self._loaded:
            self._loaded.clear()
            release_device()
            self._loaded[model] = self._open(model)
        return self._loaded[model]


def _signed(name: str, value: float) -> float:
    """Negate a loss or a latency, so that higher is better. Applied again, it converts back."""
    return -value if name.startswith(("loss", "latency")) else value
