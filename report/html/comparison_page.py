"""One self-contained page that compares several runs."""

from collections.abc import Sequence

from forkwise.report.comparison import ComparedRun, Pair
from forkwise.report.html.charts import Line
from forkwise.report.html.curves import STYLES, compared_curves
from forkwise.report.html.document import render_page
from forkwise.report.settings import differing_settings
from forkwise.report.terminal.table import score_rows


def comparison_page(runs: Sequence[ComparedRun], pairs: Sequence[Pair]) -> str:
    # Colours and dashes both repeat, but in other combinations.
    lines = [
        Line(run.tag, (), f"s{n % STYLES} d{(n + n // STYLES) % STYLES}", tag=run.tag)
        for n, run in enumerate(runs)
    ]
    training = {line: run.record.training for line, run in zip(lines, runs, strict=True)}
    curves = {
        name: compared_curves({line: own[name] for line, own in training.items() if name in own})
        for name in dict.fromkeys(name for stages in training.values() for name in stages)
    }
    return render_page(
        "comparison.html",
        runs=runs,
        lines=lines,
        pairs=pairs,
        benchmarks={
            run.tag: score_rows(scores) for run in runs if (scores := run.record.benchmark_scores())
        },
        curves=curves,
        settings=differing_settings([run.record.config for run in runs]),
    )
