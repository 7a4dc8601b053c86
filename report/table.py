"""Evaluations and timings side by side, for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

_COLUMNS = {
    "accuracy": ("accuracy", ".1%"),
    "critical_path": ("critical path", ".1f"),
    "latency": ("latency", ".1f"),
    "total_tokens": ("tokens", ".1f"),
    "spawn_rate": ("spawns", ".1%"),
    "mean_width": ("width", ".1f"),
}


def evaluation_table(heading: str, evaluations: Mapping[str, Mapping[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(heading, overflow="fold")
    for title in [*(title for title, _ in _COLUMNS.values()), "complete"]:
        table.add_column(title, justify="right")
    for name, result in evaluations.items():
        figures = [format(result[key], style) for key, (_, style) in _COLUMNS.items()]
        complete = f"{result['statuses'].get('complete', 0)}/{result['problems']}"
        table.add_row(Text(name), *figures, complete)
    return table


def retention_table(scores: Mapping[str, Mapping[str, Mapping[str, float]]]) -> Table:
    """Every model's accuracy on every task, and its perplexity on every text."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("after", overflow="fold")
    columns = [(label, kind) for label, score in [*scores.values()][-1].items() for kind in score]
    for label, kind in columns:
        table.add_column(Text(f"{label}\n{kind}"), justify="right", overflow="fold")
    for name, row in scores.items():
        figures = [
            format(row[label][kind], ".1%" if kind == "accuracy" else ".2f") if label in row else ""
            for label, kind in columns
        ]
        table.add_row(Text(name), *figures)
    return table


def benchmark_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("forkwise", "spread", "baseline", "spread", "unit", "ratio", "goal"):
        table.add_column(title, justify="right")
    for name, result in results.items():
        sides = [
            text
            for side in ("ours", "baseline")
            for text in (f"{result[side]:,.2f}", f"{result[f'{side}_spread']:.0%}")
        ]
        ratio, goal = result["ratio"], result["goal"]
        verdict = f"{goal} {'met' if ratio >= goal else 'missed'}" if goal else ""
        table.add_row(name, *sides, result["unit"], f"{ratio:.2f}", verdict)
        for detail, value in result["details"].items():
            table.add_row(f"  {detail}", f"{value:,.2f}")
    return table
