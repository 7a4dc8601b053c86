"""The work of `eval`: a model and its baselines answer the same problems, and are compared."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean

from forkwise.configs.schema import Server
from forkwise.console import progress_bar
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.answer_cache import AnswerCache, answer_cache, model_stamp
from forkwise.evals.baselines import Baseline, vote
from forkwise.evals.bootstrap import compare
from forkwise.evals.evaluate import judge_responses, sample_responses, write_rollouts
from forkwise.evals.fairness import matched_settings
from forkwise.evals.metrics import endings, summarize
from forkwise.models.precision import release_device
from forkwise.storage.ownership import Output
from forkwise.tasks.held_out import ProblemSet, coverage

_MAX_INCOMPLETE = 0.1  # a comparison warns if a larger share of a side's answers is incomplete

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Side:
    """The judged answers of the model, or of one baseline."""

    rollouts: list[Rollout]
    endings: Row  # over all samples before voting, as a truncated one sets its vote's path
    seconds: float
    max_tokens: int
    server: str | None


@dataclass(frozen=True)
class Comparison:
    problems: ProblemSet
    seed: int
    temperature: float | None  # None means 0 for one sample, and 1 for several or for votes
    samples: int
    batch_size: int

    def run(
        self,
        model: str,
        settings: Sequence[str],
        server: Server,
        baselines: Mapping[str, Baseline],
        output: Output | None,
    ) -> Row:
        """Measure the model against its baselines, and return the `eval` object."""
        others = {name: baseline.model for name, baseline in baselines.items() if baseline.model}
        models = [model, *others.values()]
        our_settings, *their_settings = matched_settings(models, settings, self.problems.test)
        if output:
            output.check()
        reasoner = Reasoner(model, seed=self.seed, **vars(replace(our_settings, server=server)))
        sides = {name: number for number, name in enumerate(baselines, 1)}  # the model is side 0
        key = self._cache_key(reasoner, settings, models, baselines)
        with answer_cache(key, reasoner.inference.threads) as cache:
            ours = self._measure("eval", reasoner, Baseline(), cache, 0, output)
            theirs = {
                name: self._measure(name, reasoner, baseline, cache, sides[name])
                for name, baseline in baselines.items()
                if name not in others
            }
            for (name, other), matched in zip(others.items(), their_settings, strict=True):
                del reasoner
                release_device()
                reasoner = Reasoner(other, seed=self.seed, **vars(matched))
                theirs[name] = self._measure(name, reasoner, Baseline(), cache, sides[name])
            return self._result(ours, {name: theirs[name] for name in baselines})

    def _cache_key(
        self,
        reasoner: Reasoner,
        settings: Sequence[str],
        models: Sequence[str],
        baselines: Mapping[str, Baseline],
    ) -> object:
        """Collect all that the answers depend on. Judging comes later, so golds are left out."""
        # A server's other settings say how it is reached, which a failure may call for changing.
        server = [reasoner.inference.server.url, reasoner.served_model]
        inference = asdict(reasoner.inference) | {"server": server}
        given = [setting for setting in settings if not setting.startswith("server")]
        prompts = [problem.turns() for problem in self.problems.test]
        sampling = [self.seed, self.temperature, self.samples, self.batch_size]
        return [[*map(model_stamp, models)], [*baselines], inference, given, prompts, sampling]

    def _measure(
        self,
        title: str,
        reasoner: Reasoner,
        baseline: Baseline,
        cache: AnswerCache,
        side: int,
        output: Output | None = None,
    ) -> _Side:
        reasoner = reasoner.using(threads=replace(reasoner.inference.threads, **baseline.limits))
        task, problems = self.problems.task, self.problems.test
        samples = baseline.votes or self.samples
        temperature = float(self.samples > 1) if self.temperature is None else self.temperature
        answers, began = cache.answers[side], time.perf_counter() - cache.seconds[side]
        try:
            with progress_bar(title) as update:
                for index, response in sample_responses(
                    reasoner,
                    problems,
                    batch_size=self.batch_size,
                    temperature=(temperature or 1.0) if baseline.votes else temperature,
                    samples=samples,
                    fixed=baseline.fixed,
                    skip=set(answers),
                ):
                    cache.add(side, index, response, time.perf_counter() - began)
                    update(len(answers), samples * len(problems))
        finally:
            rollouts = judge_responses(task, problems, samples, answers)
            if output and rollouts:
                with output.file() as draft:
                    write_rollouts(draft, rollouts)
        ended, inference = endings(rollouts), reasoner.inference
        if baseline.votes:
            groups = (rollouts[i : i + samples] for i in range(0, len(rollouts), samples))
            rollouts = [vote(group, task, inference.latency) for group in groups]
        max_tokens = inference.threads.max_tokens
        return _Side(rollouts, ended, cache.seconds[side], max_tokens, inference.server.url)

    def _result(self, ours: _Side, theirs: Mapping[str, _Side]) -> Row:
        all_rollouts = [rollout for side in (ours, *theirs.values()) for rollout in side.rollouts]

        def metrics(title: str, side: _Side) -> Row:
            if theirs and (share := 1 - side.endings["complete_rate"]) > _MAX_INCOMPLETE:
                _log.warning(
                    "%s: %.0f%% of the answers did not complete, so their lengths and any speed-up "
                    "against them mean little.",
                    *(title, 100 * share),
                )
            return {
                **summarize(side.rollouts, all_rollouts),
                **side.endings,
                **coverage([self.problems]),
                "max_tokens": side.max_tokens,
                "seconds": fmean(rollout.response.seconds for rollout in side.rollouts),
                "total_seconds": side.seconds,
            }

        def comparison(side: _Side) -> Row:
            gains = compare(ours.rollouts, side.rollouts)
            if side.server != ours.server:  # that would time two machines, and not two models
                gains["seconds"] = {"value": None, "interval": None}
            return gains

        result = metrics("eval", ours)
        compared = {
            name: metrics(name, side) | {"comparison": comparison(side)}
            for name, side in theirs.items()
        }
        return result | ({"baselines": compared} if compared else {})
