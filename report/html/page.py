"""`report.html`: one file that shows a run, and loads nothing."""

import base64
import hashlib
from collections.abc import Sequence
from statistics import fmean

from forkwise.configs.load import to_yaml
from forkwise.data.problems import Turn
from forkwise.data.rollout import Rollout
from forkwise.evals.bootstrap import compare
from forkwise.evals.metrics import accuracy_within, by_difficulty, slowest_right, with_verdicts
from forkwise.report.html import charts
from forkwise.report.html.heatmap import heat_map
from forkwise.report.html.lanes import lanes
from forkwise.report.record import RunRecord, StageRecord
from forkwise.report.rendering import render_template

_TRACES = 16
_BUDGETS = 200
_LEVELS = 12  # of difficulty that a chart has room for
_CURVES = {
    "sft": {"loss": "Loss"},
    "grpo": {"accuracy": "Accuracy", "critical_path": "Critical path", "spawn_rate": "Spawn rate"},
}


def report_page(run: RunRecord) -> str:
    (first, *later), last, pair = run.comparable(), run.stages[-1], run.before_and_after()
    earliest = {} if first in pair.values() else {first.name: first}
    budgets = [_budget_chart(earliest | pair)] if with_verdicts(last.rollouts) else []
    script = render_template("viewer.js")
    return render_template(
        "report.html",
        run=run,
        first=first,
        last=last,
        gains={s.name: compare(s.rollouts, first.rollouts) for s in later},
        curves=[chart for stage in run.stages for chart in _curves(stage)],
        comparisons=[*budgets, _width_chart(pair)],
        heat_maps={
            stage.name: heat_map(stage.conflicts) for stage in run.stages if stage.conflicts
        },
        traces=[
            {title: stage.rollouts[index] for title, stage in reversed(pair.items())}
            for index in varied(last.rollouts, _TRACES)
        ],
        lanes=lanes,
        settings=to_yaml(run.config),
        size=(charts.WIDTH, charts.HEIGHT),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def varied(rollouts: Sequence[Rollout], count: int) -> list[int]:
    """Pick rollouts of every shape and verdict in turn, by index, the right and widest first."""
    kinds: dict[tuple[bool, int, int], dict[tuple[Turn, ...], int]] = {}
    for index, rollout in enumerate(rollouts):
        kind = bool(rollout.correct), rollout.response.depth, _widest(rollout)
        kinds.setdefault(kind, {}).setdefault(rollout.problem.turns(), index)
    queues = [[*kinds[kind].values()] for kind in sorted(kinds, reverse=True)]
    return [queue[at] for at in range(count) for queue in queues if at < len(queue)][:count]


def _widest(rollout: Rollout) -> int:
    return max(rollout.response.widths, default=0)


def _curves(stage: StageRecord) -> list[charts.Chart]:
    return [
        charts.line_chart(
            f"{stage.name}: {title.lower()}",
            "step",
            {title: charts.thinned([(row["step"], row[key]) for row in stage.metrics])},
            share=key in ("accuracy", "spawn_rate"),
        )
        for key, title in _CURVES.get(stage.summary["kind"], {}).items()
        if stage.metrics
    ]


def _budget_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    slowest = slowest_right(r for stage in stages.values() for r in stage.rollouts)
    budgets = [slowest * n / _BUDGETS for n in range(_BUDGETS + 1)]
    series = {
        title: [(budget, accuracy_within(stage.rollouts, budget)) for budget in budgets]
        for title, stage in stages.items()
    }
    title = "Accuracy within a latency budget"
    return charts.line_chart(title, "budget, in decoding steps", series, share=True)


def _width_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    groups = {title: by_difficulty(stage.rollouts) for title, stage in stages.items()}
    every = [*next(iter(groups.values()))]
    levels, axis = every[:_LEVELS], "difficulty"
    if every != levels:
        axis += f", the first {_LEVELS} of {len(every)}"
    series = {
        title: [fmean(map(_widest, found[level])) for level in levels]
        for title, found in groups.items()
    }
    return charts.bar_chart("Width by difficulty (0 with no fork)", axis, levels, series)
