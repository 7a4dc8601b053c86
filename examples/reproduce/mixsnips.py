"""Score and time the models of `make calls` and `make calls-twin` on MixSNIPS.

DATA holds `snips/` and `mixsnips/test.jsonl`, whose rows are OpenAI messages with tool calls. Keep
the machine quiet: both models are timed on all of its cores. The figures go to
results/mixsnips.json.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
from experiment import RUNS, Figures, argument_parser, outcomes, read_stages, write_results

import forkwise
from forkwise import Problem, Reasoner
from forkwise.data.rollout import Rollout
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.rollouts import StoredRollouts

MODELS = {"forkwise, in threads": RUNS / "calls", "Its sequential twin": RUNS / "calls-twin"}
WIDE = RUNS / "calls-data" / "wide.jsonl"
PUBLISHED = {"Slot-Gated": 0.554, "AGIF": 0.742, "SLIM": 0.840}
TIMED = {"test": 80, "wide": 25}  # rows, as a seeded sample
_RESAMPLES = 2000


def answers(run: Path, rows: Path) -> list[Rollout]:
    """Have a run's final model answer a file's rows, once."""
    if not (stored := run.with_name(f"{run.name}-{rows.stem}.jsonl")).exists():
        forkwise.evaluate(run, rows, rollouts=stored)
    count = len(stored.read_bytes().splitlines())
    return [*StoredRollouts(stored, count, RunFolder(run).stored_config().threads)]


def requests_of(problem: Problem) -> list[str]:
    """Name a row's requests by their gold calls."""
    return problem.answer.split("\n")


def interval(problems: Sequence[Problem], top: Sequence[float], bottom: Sequence[float]) -> Figures:
    """Estimate a ratio of two sums over rows, with a 95% interval from resampling the requests.

    Rows share their requests, so a row's weight is the product of its requests' weights. These are
    the Bayesian bootstrap's: whole counts would often leave a sample of wide rows no weight at all.
    """
    names = sorted({request for problem in problems for request in requests_of(problem)})
    counts = np.random.default_rng(0).exponential(size=(len(names), _RESAMPLES))
    drawn = dict(zip(names, counts, strict=True))
    weights = np.array([np.prod([drawn[r] for r in {*requests_of(p)}], 0) for p in problems])
    bounds = np.percentile((np.array(top) @ weights) / (np.array(bottom) @ weights), [2.5, 97.5])
    return {"": sum(top) / sum(bottom), "/interval": bounds.tolist()}


def named(name: str, estimate: Figures) -> Figures:
    return {name + suffix: value for suffix, value in estimate.items()}


def share(rollouts: Sequence[Rollout], values: Sequence[float]) -> Figures:
    return interval([rollout.problem for rollout in rollouts], values, [1] * len(values))


def describe(test: Sequence[Rollout], wide: Sequence[Rollout], seen: set[str]) -> Figures:
    def forked(rollouts: Sequence[Rollout], *, single: bool) -> float:
        own = [r for r in rollouts if (len(requests_of(r.problem)) == 1) is single]
        return fmean(bool(rollout.response.widths) for rollout in own)

    unseen = [r for r in test if not any(f" {t} " in f" {r.problem.question} " for t in seen)]
    return {
        **outcomes(test),
        **named("accuracy", share(test, [bool(rollout.correct) for rollout in test])),
        "unseen/problems": len(unseen),
        "unseen/accuracy": fmean(bool(rollout.correct) for rollout in unseen),
        "forked/single": forked(test, single=True),
        "forked/several": forked(test, single=False),
        "wide/accuracy": fmean(bool(rollout.correct) for rollout in wide),
        "wide/critical_path": fmean(rollout.response.critical_path for rollout in wide),
    }


def shared_requests(snips: Path) -> set[str]:
    """Find the test requests that the published training split has too."""
    train, test = (
        {" ".join(line.split()) for line in (snips / n / "seq.in").read_text("utf-8").splitlines()}
        for n in ("train", "test")
    )
    return train & test


def timed(problems: Sequence[Problem], count: int) -> tuple[list[float], Figures]:
    """Time both models on one row after another, in turns, so that drift hits both alike."""
    reasoners = [Reasoner(run / "model") for run in MODELS.values()]
    sample = Random(0).sample(problems, min(count, len(problems)))
    for reasoner in reasoners:
        reasoner.generate(sample[-1].turns())  # reads the weights into memory
    seconds = [[each.generate(problem.turns()).seconds for each in reasoners] for problem in sample]
    ours, theirs = zip(*seconds, strict=True)
    return [fmean(ours), fmean(theirs)], interval(sample, theirs, ours)


def stage_figures(run: Path) -> dict[str, Figures]:
    """Describe each stage on the rows that were held out of SNIPS's training split."""
    stages = {"Base model": {"perplexity": _perplexity(RunFolder(run).initial())}}
    for name, stage in read_stages(run).items():
        measured = {
            "perplexity": _perplexity(stage.summary),
            "minutes": stage.summary["seconds"] / 60,
        }
        stages[f"`{name}`"] = outcomes(stage.rollouts) | measured
    return stages


def _perplexity(summary: Figures) -> float:
    return float(summary["retention"]["prose"]["perplexity"])


def main(data: Path) -> int:
    if missing := [run for run in MODELS.values() if not (run / "model").is_dir()]:
        sys.exit(f"{missing[0]} has no model yet: run `make calls calls-twin DATA=<folder>`")
    files = {"test": data / "mixsnips" / "test.jsonl", "wide": WIDE}
    both = [{name: answers(run, file) for name, file in files.items()} for run in MODELS.values()]
    seen = shared_requests(data / "snips")
    ours, twin = (describe(each["test"], each["wide"], seen) for each in both)
    pairs = zip(both[0]["test"], both[1]["test"], strict=True)
    gaps = [bool(a.correct) - bool(b.correct) for a, b in pairs]
    against = named("accuracy", share(both[0]["test"], gaps))
    for name, count in TIMED.items():
        problems = [rollout.problem for rollout in both[0][name]]
        (ours[f"{name}/seconds"], twin[f"{name}/seconds"]), ratio = timed(problems, count)
        against |= named(f"{name}/speed_up", ratio)
    goals = {
        "It gets at least 74.2% of the rows right, as AGIF does.": ours["accuracy"] >= 0.742,
        "It gets at least 84.0% right, as SLIM does.": ours["accuracy"] >= 0.84,
        "It is no more than 1 point behind the twin.": against["accuracy"] >= -0.01,
        "It answers 1.25 times as fast as the twin.": against["test/speed_up"] >= 1.25,
        "It answers rows of 4 to 6 requests twice as fast.": against["wide/speed_up"] >= 2,
        "It spawns on at most 5% of single requests.": ours["forked/single"] <= 0.05,
    }
    models = dict(zip(MODELS, (ours, twin), strict=True))
    tables = {
        "headline": models | {name: {"accuracy": score} for name, score in PUBLISHED.items()},
        "models": models,
        "against": {"In threads": against},
        **dict(zip(("stages", "twin_stages"), map(stage_figures, MODELS.values()), strict=True)),
    }
    return write_results("mixsnips", [0], tables, goals, ["DATA"])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    sys.exit(main(parser.parse_args().data))
