"""Checking on held-out data that a merged model has kept what its stage gained."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

from forkwise.data.trace import Tag, Trace
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.evaluate import evaluate
from forkwise.evals.likelihood import token_logprobs
from forkwise.launch.merging.sampling import traces_of
from forkwise.launch.merging.stage_data import StageData, is_written
from forkwise.models.context import context_length, prompt_fault
from forkwise.models.precision import release_device

Values = dict[str, list[float]]  # by metric: its value on each held-out row

FORKS_KEPT = 0.5  # GRPO needs some forks to explore, and not SFT's exact rate
SLACK = 0.01  # of the stage's value, so that a stage with no gain is not held to its last digit
_LOWER_IS_BETTER = ("loss", "latency")


class GainCheck:
    """Compares models with the stage's, row by row. The starting model runs only if needed."""

    def __init__(
        self,
        start: Path,
        end: Path,
        data: StageData,
        keep: float,
        load: Callable[[Path], Reasoner],
    ) -> None:
        self._start, self._end, self._data, self._keep, self._load = start, end, data, keep, load
        self._has_traces = any(map(is_written, data.scored))
        self._known: dict[tuple[Path, str], Values] = {}

    def missed(self, model: Path) -> tuple[str | None, dict[str, float]]:
        """Name the first metric in which a model has lost the gain, and give its mean in each."""
        means: dict[str, float] = {}
        for measure in self._measures():
            ours = self._measure(model, measure)
            means |= {metric: fmean(values) for metric, values in ours.items()}
            for metric, values in ours.items():
                if self._has_lost(metric, values, measure):
                    return metric, means
        return None, means

    def stage_means(self) -> dict[str, float]:
        known = [values for (model, _), values in self._known.items() if model == self._end]
        return {metric: fmean(each) for values in known for metric, each in values.items()}

    def _measures(self) -> Iterator[Callable[[Reasoner], Values]]:
        """Choose what shows the gain. Without a correct answer, only the stage's own words do."""
        if self._has_traces:
            yield self._likelihoods
        if self._data.judged:
            yield self._answers
        if not (self._has_traces or self.stage_means().get("accuracy")):
            yield self._likelihoods

    @cached_property
    def _traces(self) -> list[Trace]:
        return traces_of(self._load(self._end), self._data.scored, self._data)

    def _has_lost(
        self, metric: str, values: list[float], measure: Callable[[Reasoner], Values]
    ) -> bool:
        stage = self._remembered(self._end, measure)[metric]
        if metric == "forks":
            return fmean(values) < FORKS_KEPT * fmean(stage)
        sign = -1 if metric in _LOWER_IS_BETTER else 1
        drops = [sign * (theirs - ours) for theirs, ours in zip(stage, values, strict=True)]
        noise = stdev(drops) / math.sqrt(len(drops)) if len(drops) > 1 else 0
        if (drop := fmean(drops) - noise) <= SLACK * fmean(stage):
            return False
        gain = sign * (fmean(stage) - fmean(self._remembered(self._start, measure)[metric]))
        return drop > (1 - self._keep) * gain

    def _remembered(self, model: Path, measure: Callable[[Reasoner], Values]) -> Values:
        if (key := (model, measure.__name__)) not in self._known:
            self._known[key] = self._measure(model, measure)
        return self._known[key]

    def _measure(self, model: Path, measure: Callable[[Reasoner], Values]) -> Values:
        if measure == self._likelihoods and not self._traces:  # before a second model is loaded
            return {}
        found = measure(self._load(model))
        release_device()
        return {metric: values for metric, values in found.items() if values}

    def _likelihoods(self, reasoner: Reasoner) -> Values:
        """Measure each trace's loss, and the probability of each of its forks."""
        forks = {reasoner.vocabulary.ids.get(tag) for tag in (Tag.SPAWN, Tag.RACE)}
        rows = token_logprobs(reasoner, self._traces)
        return {
            "loss": [-fmean(logprob for _, logprob in row) for row in rows if row],
            "forks": [
                math.exp(logprob) for row in rows for token, logprob in row if token in forks
            ],
        }

    def _answers(self, reasoner: Reasoner) -> Values:
        """Measure greedy answers. A stage that is given its traces has no latency of its own."""
        limit, rollouts = context_length(reasoner.config), []
        for task, problems in self._data.judged:
            asked = [row for row in problems if not prompt_fault(limit, reasoner.vocabulary, row)]
            rollouts += evaluate(reasoner, task, asked, batch_size=self._data.batch_size)
        latencies = [] if self._has_traces else [each.response.latency for each in rollouts]
        return {"accuracy": [float(bool(each.correct)) for each in rollouts], "latency": latencies}
