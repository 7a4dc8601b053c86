"""`report.html`: one self-contained page that shows a run."""

import base64
import hashlib
from collections.abc import Sequence
from statistics import fmean

from forkwise.configs.load import to_yaml
from forkwise.data.problems import Turn
from forkwise.data.rollout import Rollout
from forkwise.evals.bootstrap import compare
from forkwise.evals.metrics import accuracy_within, by_difficulty, slowest_correct, with_verdicts
from forkwise.report.html import charts
from forkwise.report.html.heatmap import heat_map
from forkwise.report.html.lanes import lanes
from forkwise.report.record import RunRecord, StageRecord
from forkwise.report.rendering import render_template

_TRACES = 16
_BUDGETS = 200
_LEVELS = 12  # how many levels of difficulty a chart has room for
_CURVES = {
    "sft": {"loss": "Loss"},
    "grpo": {"accuracy": "Accuracy", "critical_path": "Critical path", "spawn_rate": "Spawn rate"},
}


def report_page(run: RunRecord) -> str:
    (first, *later), last, pair = run.comparable(), run.stages[-1], run.before_and_after()
    earliest = {} if first in pair.values() else {first.name: first}
    budgets = [_budget_chart(earliest | pair)] if with_verdicts(last.rollouts) else []
    merges = [stage for stage in run.stages if stage.conflicts]
    script = render_template("viewer.js")
    return render_template(
        "report.html",
        run=run,
        first=first,
        last=last,
        gains={stage.name: compare(stage.rollouts, first.rollouts) for stage in later},
        curves=[chart for stage in run.stages for chart in _curves(stage)],
        comparisons=[*budgets, _width_chart(pair)],
        heat_maps={stage.name: heat_map(stage.conflicts) for stage in merges},
        traces=[
            {title: stage.rollouts[index] for title, stage in reversed(pair.items())}
            for index in pick_varied(last.rollouts, _TRACES)
        ],
        lanes=lanes,
        settings=to_yaml(run.config),
        size=(charts.WIDTH, charts.HEIGHT),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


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


def _curves(stage: StageRecord) -> list[charts.Chart]:
    return [
        charts.line_chart(
            f"{stage.name}: {title.lower()}",
            "step",
            {title: charts.downsample([(row["step"], row[key]) for row in stage.metrics])},
            share=key in ("accuracy", "spawn_rate"),
        )
        for key, title in _CURVES.get(stage.summary["kind"], {}).items()
        if stage.metrics
    ]


def _budget_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    slowest = slowest_correct(rollout for stage in stages.values() for rollout in stage.rollouts)
    budgets = [slowest * n / _BUDGETS for n in range(_BUDGETS + 1)]
    series = {
        title: [(budget, accuracy_within(stage.rollouts, budget)) for budget in budgets]
        for title, stage in stages.items()
    }
    title = "Accuracy within a latency budget"
    return charts.line_chart(title, "budget, in decoding steps", series, share=True)


def _width_chart(stages: dict[str, StageRecord]) -> charts.Chart:
    groups = {title: by_difficulty(stage.rollouts) for title, stage in stages.items()}
    all_levels = [*next(iter(groups.values()))]
    levels, axis = all_levels[:_LEVELS], "difficulty"
    if all_levels != levels:
        axis += f", the first {_LEVELS} of {len(all_levels)}"
    series = {
        title: [fmean(map(_widest, by_level[level])) for level in levels]
        for title, by_level in groups.items()
    }
    return charts.bar_chart("Width by difficulty (0 with no fork)", axis, levels, series)
