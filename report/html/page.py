"""`report.html`: one self-contained page that shows a run."""

from collections.abc import Sequence
from statistics import fmean

from forkwise.data.problems import Turn
from forkwise.data.rollout import Rollout
from forkwise.evals.bootstrap import compare
from forkwise.evals.metrics import accuracy_within, by_difficulty, slowest_correct, with_verdicts
from forkwise.report.html import charts
from forkwise.report.html.curves import stage_curves
from forkwise.report.html.document import render_page
from forkwise.report.html.heatmap import heat_map
from forkwise.report.html.lanes import drawing
from forkwise.report.record import RunRecord, StageRecord
from forkwise.report.samples import recent_groups, tree_history
from forkwise.report.settings import public_yaml
from forkwise.report.terminal.table import score_rows

_TRACES = 16
_BUDGETS = 200
_LEVELS = 12  # how many levels of difficulty a chart has room for


def report_page(run: RunRecord) -> str:
    rules, training = run.config.threads, run.training.items()
    return render_page(
        "report.html",
        run=run,
        curves={name: stage_curves(stage) for name, stage in training},
        histories={name: tree_history(stage, rules) for name, stage in training},
        groups={name: recent_groups(stage, rules) for name, stage in training},
        heat_maps={each.name: heat_map(each.conflicts) for each in run.stages if each.conflicts},
        draw=drawing,
        settings=public_yaml(run.config),
        **(_evaluations(run) if run.stages else {}),
    )


def _evaluations(run: RunRecord) -> dict[str, object]:
    """Compute what the page shows of the test problems."""
    (first, *later), last, pair = run.comparable(), run.stages[-1], run.before_and_after()
    earliest = {} if any(first is stage for stage in pair.values()) else {first.name: first}
    budgets = [_budget_chart(earliest | pair)] if with_verdicts(last.outlines) else []
    return {
        "first": first,
        "last": last,
        "gains": {stage.name: compare(stage.outlines, first.outlines) for stage in later},
        "comparisons": [*budgets, _width_chart(pair)],
        "benchmarks": score_rows(scores) if (scores := run.benchmark_scores()) else None,
        "traces": [
            {title: stage.rollouts[index] for title, stage in reversed(pair.items())}
            for index in pick_varied(last.outlines, _TRACES)
        ],
    }


def pick_varied(rollouts: Sequence[Rollout], count: int) -> list[int]:
    """Pick the indices of rollouts of each shape and verdict in turn, correct and widest first."""
    kinds: dict[tuple[bool, int, int], dict[tuple[Turn, ...], int]] = {}
    for index, rollout in enumerate(rollouts):
        kind = bool(rollout.correct), rollout.response.depth, _widest(rollout)
        kinds.setdefault(kind, {}).setdefault(rollout.problem.turns(), index)
    queues = [[*kinds[kind].values()] for kind in sorted(kinds, reverse=True)]
    return [queue[i] for i in range(count) for queue in queues if i < len(queue)][:count]


def _widest(rollout: Rollout) -> int:
    return max(rollout.response.widths, default=0)


def _budget_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    slowest = slowest_correct(rollout for stage in stages.values() for rollout in stage.outlines)
    budgets = [slowest * n / _BUDGETS for n in range(_BUDGETS + 1)]
    lines = [
        charts.Line(title, [(b, accuracy_within(stage.outlines, b)) for b in budgets], f"s{n} d{n}")
        for n, (title, stage) in zip(reversed(range(len(stages))), stages.items(), strict=True)
    ]
    title = "Accuracy within a latency budget"
    return charts.line_chart(title, "budget, in decoding steps", lines, share=True)


def _width_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    groups = {title: by_difficulty(stage.outlines) for title, stage in stages.items()}
    all_levels = [*next(iter(groups.values()))]
    levels, axis = all_levels[:_LEVELS], "difficulty"
    if all_levels != levels:
        axis += f", the first {_LEVELS} of {len(all_levels)}"
    series = {
        title: [fmean(map(_widest, by_level[level])) for level in levels]
        for title, by_level in groups.items()
    }
    return charts.bar_chart("Width by difficulty (0 with no fork)", axis, levels, series)
