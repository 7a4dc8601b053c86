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

_CUT_SHORT = 0.1  # of a side's answers, above which a comparison gets a warning

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Side:
    """The judged answers of the model, or of one baseline."""

    rollouts: list[Rollout]
    endings: Row  # of every sample, since one that is truncated sets the path of its vote
    seconds: float
    max_tokens: int
    server: str | None


@dataclass(frozen=True)
class Measurement:
    problems: ProblemSet
    seed: int
    temperature: float | None  # with none, 0 for one sample and 1 for several or for votes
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
        others = {name: how.model for name, how in baselines.items() if how.model}
        models = [model, *others.values()]
        our_settings, *their_settings = matched_settings(models, settings, self.problems.test)
        if output:
            output.check()
        reasoner = Reasoner(model, seed=self.seed, **vars(replace(our_settings, server=server)))
        numbers = {name: number for number, name in enumerate(baselines, 1)}
        with answer_cache(
            self._key(reasoner, settings, models, baselines), reasoner.usage.threads
        ) as cache:
            ours = self._measure("eval", reasoner, Baseline(), cache, 0, output)
            theirs = {
                name: self._measure(name, reasoner, how, cache, numbers[name])
                for name, how in baselines.items()
                if name not in others
            }
            for (name, other), matched in zip(others.items(), their_settings, strict=True):
                del reasoner
                release_device()
                reasoner = Reasoner(other, seed=self.seed, **vars(matched))
                theirs[name] = self._measure(name, reasoner, Baseline(), cache, numbers[name])
            return self._result(ours, {name: theirs[name] for name in baselines})

    def _key(
        self,
        reasoner: Reasoner,
        settings: Sequence[str],
        models: Sequence[str],
        baselines: Mapping[str, Baseline],
    ) -> object:
        """All that the answers depend on. Golds and the checker are not: judging comes after."""
        # A server's other settings say how it is reached, which a failure may call for changing.
        usage = asdict(reasoner.usage) | {
            "server": [reasoner.usage.server.url, reasoner.served_model]
        }
        given = [setting for setting in settings if not setting.startswith("server")]
        asked = [problem.turns() for problem in self.problems.test]
        sampling = [self.seed, self.temperature, self.samples, self.batch_size]
        return [[*map(model_stamp, models)], [*baselines], usage, given, asked, sampling]

    def _measure(
        self,
        title: str,
        reasoner: Reasoner,
        how: Baseline,
        cache: AnswerCache,
        side: int,
        output: Output | None = None,
    ) -> _Side:
        reasoner = reasoner.using(threads=replace(reasoner.usage.threads, **how.limits))
        task, problems, samples = self.problems.task, self.problems.test, how.votes or self.samples
        heat = float(self.samples > 1) if self.temperature is None else self.temperature
        answers, began = cache.answers[side], time.perf_counter() - cache.seconds[side]
        try:
            with progress_bar(title) as update:
                for index, response in sample_responses(
                    *(reasoner, problems),
                    batch_size=self.batch_size,
                    temperature=(heat or 1.0) if how.votes else heat,
                    samples=samples,
                    fixed=how.fixed,
                    skip=set(answers),
                ):
                    cache.add(side, index, response, time.perf_counter() - began)
                    update(len(answers), samples * len(problems))
        finally:
            rollouts = judge_responses(task, problems, samples, answers)
            if output and rollouts:
                with output.file() as draft:
                    write_rollouts(draft, rollouts)
        ended, usage = endings(rollouts), reasoner.usage
        if how.votes:
            groups = (rollouts[at : at + samples] for at in range(0, len(rollouts), samples))
            rollouts = [vote(group, task, usage.latency) for group in groups]
        return _Side(
            rollouts, ended, cache.seconds[side], usage.threads.max_tokens, usage.server.url
        )

    def _result(self, ours: _Side, theirs: Mapping[str, _Side]) -> Row:
        everyones = [r for side in (ours, *theirs.values()) for r in side.rollouts]

        def metrics(title: str, side: _Side) -> Row:
            if theirs and (share := 1 - side.endings["complete_rate"]) > _CUT_SHORT:
                _log.warning(
                    "%s: %.0f%% of the answers did not complete, so their lengths and any speed-up "
                    "against them mean little.",
                    *(title, 100 * share),
                )
            return {
                **summarize(side.rollouts, everyones),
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
