"""The work of `eval`: a model and its baselines answer the same problems, and are compared."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from statistics import fmean

from forkwise.configs.sampling import EvalSampling
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.answer_cache import AnswerCache, answer_cache, model_stamp
from forkwise.evals.baselines import Baseline, vote
from forkwise.evals.bootstrap import compare
from forkwise.evals.evaluate import judge_responses, score
from forkwise.evals.fairness import matched_settings
from forkwise.evals.metrics import endings, warn_if_incomplete
from forkwise.models.precision import release_device
from forkwise.storage.files import write_rows
from forkwise.storage.ownership import Output
from forkwise.tasks.held_out import BenchmarkSet

_OURS = ""  # the evaluated model's name among its baselines


@dataclass(frozen=True)
class _Side:
    """The judged answers of the model, or of one baseline, to one set of problems."""

    rollouts: list[Rollout]
    endings: Row  # over all samples before voting, as a truncated one sets its vote's path
    sampling: EvalSampling
    seconds: float
    max_tokens: int
    server: str | None


@dataclass(frozen=True)
class Scored:
    """An `eval` object, with the rollouts of the model and of each baseline."""

    metrics: Row
    rollouts: list[Rollout]
    baselines: dict[str, list[Rollout]]


class Comparison:
    """One evaluation on the labelled `sets`. Each model is loaded once, and each set is seeded."""

    def __init__(
        self,
        sets: Mapping[str, BenchmarkSet],
        baselines: Mapping[str, Baseline],
        seed: int,
        batch_size: int,
        output: Output | None,
    ) -> None:
        self._sets, self._seed, self._batch_size, self._output = sets, seed, batch_size, output
        self._baselines = baselines
        self._sides: dict[tuple[str, str], _Side] = {}  # by set and by baseline, as they end
        self._judged: dict[str, list[Rollout]] = {}  # the model's own, by set

    def run(
        self, model: str | Reasoner, settings: Sequence[str], server_url: str | None
    ) -> dict[str, Scored]:
        """Measure the model against its baselines, and return the result on each set."""
        others = {name: other.model for name, other in self._baselines.items() if other.model}
        own = {name: baseline for name, baseline in self._baselines.items() if name not in others}
        problems = [problem for each in self._sets.values() for problem in each.problems.test]
        ours, *theirs = matched_settings([model, *others.values()], settings, problems)
        ours.server.url = server_url or ours.server.url
        if self._output:
            self._output.check()
        if isinstance(model, Reasoner):  # no file tells whether its weights have changed
            reasoner, key = model.using(**vars(ours)), None
        else:
            reasoner = Reasoner(model, **vars(ours))
            key = self._cache_key(reasoner, settings, [model, *others.values()])
        rules = ours.threads
        with answer_cache(key, rules) if key else nullcontext(AnswerCache(rules)) as cache:
            self._measure_all(reasoner, {_OURS: Baseline(), **own}, cache)
            for (name, other), matched in zip(others.items(), theirs, strict=True):
                del reasoner
                release_device()
                reasoner = Reasoner(other, **vars(matched))
                self._measure_all(reasoner, {name: Baseline()}, cache)
            return {label: self._result(label) for label in self._sets}

    def _cache_key(
        self, reasoner: Reasoner, settings: Sequence[str], models: Sequence[str]
    ) -> object:
        """Collect all that the answers depend on. Judging comes later, so golds are left out."""
        # A server's other settings say how it is reached, which a failure may call for changing.
        server = [reasoner.inference.server.url, reasoner.served_model]
        inference = asdict(reasoner.inference) | {"server": server}
        given = [setting for setting in settings if not setting.startswith("server")]
        sets = [
            [[problem.turns() for problem in each.problems.test], asdict(each.sampling)]
            for each in self._sets.values()
        ]
        sides = [[*map(model_stamp, models)], [*self._baselines]]
        return [sides, inference, given, sets, self._seed, self._batch_size]

    def _measure_all(
        self, reasoner: Reasoner, baselines: Mapping[str, Baseline], cache: AnswerCache
    ) -> None:
        for label in self._sets:
            seeded = reasoner.using(seed=self._seed)
            for name, baseline in baselines.items():
                self._sides[label, name] = self._measure(label, name, seeded, baseline, cache)

    def _measure(
        self, label: str, name: str, reasoner: Reasoner, baseline: Baseline, cache: AnswerCache
    ) -> _Side:
        reasoner = reasoner.using(threads=replace(reasoner.inference.threads, **baseline.limits))
        task, problems = self._sets[label].problems.task, self._sets[label].problems.test
        side, sampling = len(self._sides), self._sets[label].sampling
        if votes := baseline.votes:
            sampling = replace(sampling, samples=votes, temperature=sampling.temperature or 1.0)
        title, size, fixed = self._title(label, name), self._batch_size, baseline.fixed
        try:
            cache.complete(side, title, reasoner, problems, sampling, batch_size=size, fixed=fixed)
        except BaseException:
            if self._output and name == _OURS and (answers := cache.answers[side]):
                self._save(label, judge_responses(task, problems, sampling.samples, answers))
            raise
        rollouts = judge_responses(task, problems, sampling.samples, cache.answers[side])
        if name == _OURS:
            self._save(label, rollouts)
        ended, inference = endings(rollouts), reasoner.inference
        if votes:
            groups = (rollouts[i : i + votes] for i in range(0, len(rollouts), votes))
            rollouts = [vote(group, task, inference.latency) for group in groups]
            sampling = replace(sampling, samples=1)
        limit, url = inference.threads.max_tokens, inference.server.url
        return _Side(rollouts, ended, sampling, cache.seconds[side], limit, url)

    def _title(self, label: str, name: str) -> str:
        return (name or "eval") + f" on {label}" * (len(self._sets) > 1)

    def _save(self, label: str, rollouts: list[Rollout]) -> None:
        """Write the model's answers so far. With several sets, each row names its own."""
        self._judged[label] = rollouts
        rows = (
            ({"benchmark": each} if len(self._sets) > 1 else {}) | rollout.to_json()
            for each, judged in self._judged.items()
            for rollout in judged
        )
        if self._output:
            with self._output.file() as draft:
                write_rows(draft, rows)

    def _result(self, label: str) -> Scored:
        ours, problems = self._sides[label, _OURS], self._sets[label].problems
        theirs = {name: self._sides[label, name] for name in self._baselines}
        all_rollouts = [rollout for side in (ours, *theirs.values()) for rollout in side.rollouts]

        def metrics(name: str, side: _Side) -> Row:
            if theirs:
                warn_if_incomplete(self._title(label, name), side.endings)
            return {
                **score(side.rollouts, [problems], side.sampling, side.max_tokens, all_rollouts),
                **side.endings,
                "seconds": fmean(rollout.response.seconds for rollout in side.rollouts),
                "total_seconds": side.seconds,
            }

        def comparison(side: _Side) -> Row:
            gains = compare(ours.rollouts, side.rollouts)
            if side.server != ours.server:  # that would time two machines, and not two models
                gains["seconds"] = {"value": None, "interval": None}
            return gains

        result = metrics(_OURS, ours)
        compared = {
            name: metrics(name, side) | {"comparison": comparison(side)}
            for name, side in theirs.items()
        }
        result |= {"baselines": compared} if compared else {}
        return Scored(result, ours.rollouts, {name: side.rollouts for name, side in theirs.items()})
