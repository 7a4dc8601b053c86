"""Scoring a run's final model on its benchmarks, against its starting model without forks.

Many samples of long traces are dear. No other model answers, and each answer is kept as it ends.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from forkwise.data.response import Row
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.evals.answer_cache import answers_in
from forkwise.evals.baselines import NO_FORKS
from forkwise.evals.bootstrap import compare
from forkwise.evals.evaluate import judge_responses, score, write_rollouts
from forkwise.evals.metrics import warn_if_incomplete
from forkwise.launch.run_folder.benchmarks import (
    INITIAL,
    answer_files,
    final_name,
    model_named,
    stored_scores,
    unscored_benchmarks,
)
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.rollouts import StoredRollouts
from forkwise.launch.stages.context import RunContext
from forkwise.models.context import check_prompts
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.models.precision import release_device
from forkwise.tasks.contamination import HeldOutIndex


def check_benchmarks(run: RunContext) -> None:
    """Refuse before training a problem that the model cannot be asked, or has been taught."""
    # These stages keep their traces, so no digest changes when a new benchmark has their problems.
    stages = run.config.stages.items()
    taught = [name for name, stage in stages if getattr(stage, "traces", None) == "teacher"]
    for label, benchmark in run.inputs.benchmarks.items():
        model, problems = load_model_config(run.folder.initial_model), benchmark.problems.test
        check_prompts(problems, model, load_vocabulary(run.folder.initial_model, model))
        from_file = HeldOutIndex(problem for problem in problems if problem.source)
        for name in taught:
            if seen := from_file.partition(run.inputs.train[name])[1]:
                raise UserError(
                    f"benchmarks.{label}: {name} has trained on {len(seen)} of its problems. "
                    "Leave it out, or start again in another run.dir."
                )


def score_benchmarks(run: RunContext) -> None:
    """Score the final model on each benchmark that it lacks, and then add the baseline to each."""
    config, folder, benchmarks = run.config, run.folder, run.inputs.benchmarks
    files = {
        label: answer_files(config, folder, label, benchmarks[label])
        for label in unscored_benchmarks(config, folder, benchmarks)
    }
    for name in (final_name(config), INITIAL):
        _score_model(run, name, {label: each for label, each in files.items() if name in each})


def _score_model(run: RunContext, name: str, files: Mapping[str, Mapping[str, str]]) -> None:
    @cache
    def load() -> Reasoner:
        release_device()
        reasoner = run.reasoner(model_named(run.folder, name))
        limits = NO_FORKS if name == INITIAL else {}
        return reasoner.using(threads=replace(reasoner.inference.threads, **limits))

    for label, sides in files.items():
        if not (run.folder.root / sides[name]).exists() and not _copy_reused(run, sides[name]):
            _answer(run, label, name, load, run.folder.root / sides[name])
        # The baseline joins the score in its own turn.
        result = _score(run, label, sides if name == INITIAL else {name: sides[name]})
        scores = stored_scores(run.config, run.folder) | {label: result}
        run.folder.record(final_name(run.config), benchmarks=scores)


def _copy_reused(run: RunContext, file: str) -> bool:
    """Take the answers from the run that `run.reuse` names, if it has the very same file."""
    if not run.config.run.reuse:
        return False
    other = RunFolder(Path(run.config.run.reuse))
    if found := other.output(other.root / file).owns():
        with run.folder.output(run.folder.root / file).file() as draft:
            shutil.copyfile(other.root / file, draft)
    return found


def _answer(
    run: RunContext, label: str, name: str, load: Callable[[], Reasoner], path: Path
) -> None:
    run.begin()
    benchmark, reasoner = run.inputs.benchmarks[label], load().using(seed=run.config.seed)
    task, problems, sampling = benchmark.problems.task, benchmark.problems.test, benchmark.sampling
    unfinished = run.folder.output(path.with_suffix(".unfinished.jsonl"))
    with answers_in(unfinished, reasoner.inference.threads) as kept:
        title, size = f"eval {name} on {label}", run.config.eval.batch_size
        kept.complete(0, title, reasoner, problems, sampling, after_each=run.begin, batch_size=size)
        rollouts = judge_responses(task, problems, sampling.samples, kept.answers[0])
        with run.folder.output(path).file() as draft:
            write_rollouts(draft, rollouts)


def _score(run: RunContext, label: str, files: Mapping[str, str]) -> Row:
    """Compute the `eval` object of the first file, with that of the other as its baseline."""
    benchmark, rules = run.inputs.benchmarks[label], run.config.threads
    count = len(benchmark.problems.test) * benchmark.sampling.samples
    sides = {
        name: StoredRollouts(run.folder.root / file, count, rules).outlines()
        for name, file in files.items()
    }
    everyone = [rollout for side in sides.values() for rollout in side]
    scores = {
        name: score(side, [benchmark.problems], benchmark.sampling, rules.max_tokens, everyone)
        | {"rollouts": files[name]}
        for name, side in sides.items()
    }
    ours = scores[final := final_name(run.config)]
    if INITIAL in sides:
        for name in sides:
            warn_if_incomplete(f"{name} on {label}", scores[name])
        comparison = compare(sides[final], sides[INITIAL])
        ours["baselines"] = {INITIAL: scores[INITIAL] | {"comparison": comparison}}
    return ours
