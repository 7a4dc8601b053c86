"""Teach SmolLM2 to spawn on arithmetic, and compare what each way of merging keeps and forgets.

The runs are under runs/smollm2-merges, and take several hours on a CPU. The figures go to
results/smollm2.json, and their plot to docs/retention.svg.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import sub
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

from compare_merges import OURS, configure, title, train_config, train_ways
from experiment import (
    PLAIN_GRPO,
    ROOT,
    Figures,
    Goals,
    Tables,
    argument_parser,
    outcomes,
    read_stages,
    write_results,
)
from replay import train_with_replay
from retention import held_out_texts, paired, passage_losses, share_of_way
from retention_plot import plot

from forkwise import Reasoner
from forkwise.configs.schema import Auto
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Tag, critical_path
from forkwise.evals.evaluate import evaluate, write_rollouts
from forkwise.evals.likelihood import tokenized
from forkwise.launch.inputs.sources import check_inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.rollouts import StoredRollouts
from forkwise.merge.io.sources import open_updates
from forkwise.merge.merge import write_merge
from forkwise.merge.methods.continual import Method
from forkwise.merge.tensors import MergePlan
from forkwise.storage.files import atomic_dir
from forkwise.tasks.held_out import ProblemSet
from forkwise.tasks.synthesis.synthesize import synthesize

SEED = 0
TEST_PROBLEMS = 500
SETTINGS = (f"seed={SEED}", f"eval.problems={TEST_PROBLEMS}", "eval.subset=first", PLAIN_GRPO)
FEW_PROBLEMS = 8  # for the merged run's own tests, as only its final model is compared
CURVE_PROBLEMS = 64  # the first of the test problems
TAGS = [tag.value for tag in Tag]


def remembered(file: Path, measure: Callable[[], Figures]) -> Figures:
    """Measure once, so that an interrupted experiment goes on where it was."""
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return dict(json.loads(file.read_bytes()))


def text_losses(reasoner: Reasoner) -> Figures:
    return {kind: passage_losses(reasoner, texts) for kind, texts in held_out_texts().items()}


def losses_of(model: Path) -> Figures:
    file = model.parent.with_name(f"{model.parent.name}-{model.name}.json")
    return remembered(file, lambda: text_losses(Reasoner(model)))


def problems_of(run: Path) -> ProblemSet:
    (source,) = check_inputs(RunFolder(run).stored_config())[0].values()
    return source.held_out


def final_answers(run: Path, unmerged: Path) -> list[Rollout]:
    """Have a run's final model answer the test problems of the run with no merge, once."""
    if run == unmerged:
        return [*read_stages(run)["grpo-merged"].rollouts]
    if not (file := run.with_suffix(".jsonl")).exists():
        problems = problems_of(unmerged)
        rollouts = evaluate(Reasoner(run / "model"), problems.task, problems.test, batch_size=64)
        write_rollouts(file, rollouts)
    return [*StoredRollouts(file, TEST_PROBLEMS, RunFolder(run).stored_config().threads)]


def sequential_paths(run: Path) -> list[float]:
    """Count the tokens of the task's sequential trace for each test problem."""
    problems, reasoner = problems_of(run), Reasoner(run / "initial")
    rules = replace(reasoner.inference.threads, max_width=1)
    traces = synthesize(problems.task, problems.test, 0, rules, Random(SEED)).traces
    return [critical_path(trace.root) for trace in tokenized(reasoner, traces)]


def scaled_merge(unmerged: Path, method: str, step: float) -> Figures:
    """Merge the stages of the run that had no merges by a method that reads weights alone."""
    base, whole = unmerged / "initial", unmerged / "model"
    if method == "gcwm" and not (whole := unmerged.with_name("gcwm-whole")).exists():
        updates = open_updates(
            base, [unmerged / f"stages/{s}/model" for s in ("sft", "grpo")], True
        )
        with atomic_dir(whole) as draft:
            write_merge(MergePlan(updates, method=Method("gcwm")), draft)
    with TemporaryDirectory(dir=unmerged.parent) as name:
        plan = MergePlan(open_updates(base, [whole], True), step=step, whole_tokens=TAGS)
        write_merge(plan, Path(name))
        return point_of(Path(name), unmerged)


def point_of(model: Path, unmerged: Path) -> Figures:
    reasoner, problems = Reasoner(model), problems_of(unmerged)
    rollouts = evaluate(reasoner, problems.task, problems.test[:CURVE_PROBLEMS], batch_size=64)
    return {"accuracy": outcomes(rollouts)["correct"], **text_losses(reasoner)}


def replay_point(unmerged: Path) -> Figures:
    model = train_with_replay(unmerged)
    return remembered(unmerged.with_name("replay.json"), partial(point_of, model, unmerged))


def curve_point(unmerged: Path, method: str, step: float) -> Figures:
    file = unmerged.with_name(f"{method}-{step:g}.json")
    return remembered(file, partial(scaled_merge, unmerged, method, step))


def measure(runs: Mapping[str, Path]) -> tuple[Tables, Goals]:
    """Measure the runs, which are given by their way of merging."""
    answers = {way: final_answers(run, runs["none"]) for way, run in runs.items()}
    correct = {way: [float(bool(r.correct)) for r in rows] for way, rows in answers.items()}
    latency = {way: [r.response.latency for r in rows] for way, rows in answers.items()}
    losses = {way: losses_of(run / "model") for way, run in runs.items()}
    before, sequential = losses_of(runs["none"] / "initial"), sequential_paths(runs["none"])

    def perplexities(found: Figures) -> Figures:
        return {f"perplexity/{kind}": math.exp(fmean(found[kind])) for kind in before}

    def won_back(found: Figures) -> dict[str, tuple[float, list[float]]]:
        columns = {kind: (losses["none"][kind], found[kind], before[kind]) for kind in before}
        return {f"won_back/{kind}": paired(share_of_way, *each) for kind, each in columns.items()}

    def against_none(way: str) -> Figures:
        found = won_back(losses[way]) | {
            "accuracy": paired(sub, correct[way], correct["none"]),
            "gain_kept": paired(share_of_way, sequential, latency[way], latency["none"]),
        }
        intervals = {f"{key}/interval": interval for key, (_, interval) in found.items()}
        return {key: value for key, (value, _) in found.items()} | intervals

    points = {
        title(way): losses[way] | {"accuracy": fmean(correct[way][:CURVE_PROBLEMS])} for way in runs
    }
    points[title("replay")] = replay_point(runs["none"])
    for method in ("sum", "gcwm"):
        steps = [step for step in reversed(Auto().steps) if (method, step) != ("sum", 1)]
        points |= {f"`{method}` at {s:g}": curve_point(runs["none"], method, s) for s in steps}
    curves = {
        name: {"accuracy": point["accuracy"]} | {k: v for k, (v, _) in won_back(point).items()}
        for name, point in points.items()
    }
    tables = {
        "ways": {"Before training": perplexities(before)}
        | {"The task's sequential traces": {"critical_path": fmean(sequential)}}
        | {title(way): outcomes(answers[way]) | perplexities(losses[way]) for way in runs},
        "against_none": {title(way): against_none(way) for way in runs if way != "none"},
        "curves": curves,
    }
    return tables, goals_of(tables["against_none"][title(OURS)], curves)


def goals_of(ours: Figures, curves: Mapping[str, Figures]) -> Goals:
    point = curves[title(OURS)]
    rivals = [figures for name, figures in curves.items() if " at " in name]
    return {
        f"`{OURS}` wins back at least 80% on prose.": ours["won_back/prose"] >= 0.8,
        "It wins back at least 80% on Python.": ours["won_back/python"] >= 0.8,
        "It costs at most 1 point of accuracy.": ours["accuracy"] >= -0.01 - 1e-9,
        "It keeps at least 95% of the gain in latency.": ours["gain_kept"] >= 0.95,
        "Any step of `sum` or `gcwm` that wins back as much of a text is less accurate.": all(
            rival["accuracy"] < point["accuracy"]
            for rival in rivals
            for key in ("won_back/prose", "won_back/python")
            if rival[key] >= point[key]
        ),
    }


def train_merged(unmerged: Path) -> Path:
    config = configure("smollm2", unmerged.parent, OURS, SETTINGS)
    config.run.reuse, config.eval.problems = str(unmerged), FEW_PROBLEMS
    return train_config(config, unmerged.parent.name, OURS)


def main() -> int:
    none = train_ways("smollm2", "smollm2-merges", [], *SETTINGS)["none"]
    tables, goals = measure({"none": none, OURS: train_merged(none)})
    (ROOT / "docs/retention.svg").write_text(plot(tables["curves"]))
    return write_results("smollm2", [SEED], tables, goals)


if __name__ == "__main__":
    argument_parser(__doc__).parse_args()
    sys.exit(main())
