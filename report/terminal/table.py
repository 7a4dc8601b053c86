"""Evaluations and timings side by side, for a terminal."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from statistics import fmean
from typing import Any, Literal

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from forkwise.configs.sampling import describe_sampling
from forkwise.console import printable
from forkwise.evals.metrics import complete_share, malformed_share, truncated_share
from forkwise.report.rendering import (
    percent,
    problem_count,
    score_kind,
    score_text,
    styled,
    with_interval,
)

_TEXT_WIDTH = 120
_COLUMNS = {
    "accuracy": ("accuracy", ".1%"),
    "critical_path": ("critical path", ".1f"),
    "latency": ("latency", ".1f"),
    "total_tokens": ("tokens", ".1f"),
    "spawn_rate": ("spawns", ".1%"),
    "mean_width": ("width", ".1f"),
}
_BY_LEVEL = {
    "problems": ("problems", "d"),
    **{key: column for key, column in _COLUMNS.items() if key != "latency"},
    "mean_depth": ("depth", ".1f"),
}
_DETAILS = {
    "accuracy": ("accuracy", ".1%"),
    "critical_path": ("critical path", ".1f"),
    "critical_path_median": ("  median", "g"),
    "critical_path_p95": ("  95th percentile", "g"),
    **_COLUMNS,
    "peak_context": ("peak context", "d"),
    "seconds": ("seconds for an answer", ".3g"),
}
_COVERAGE: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "problems": problem_count,
    "complete": lambda result: percent(complete_share(result)),
    "malformed": lambda result: percent(malformed_share(result)),
    "truncated": lambda result: percent(truncated_share(result)),
    "token limit": lambda result: str(result.get("max_tokens", "")),
}
_GAINS = {
    "accuracy": ("points of accuracy", "+.1f", 100),
    "speed_up": ("speed-up", ".2f", 1),
    "shortening": ("  by shortening", ".2f", 1),
    "parallelism": ("  by parallelism", ".2f", 1),
    "seconds": ("on the clock", ".2f", 1),
}
_SCORES: list[tuple[str, Callable[[Mapping[str, Any]], Any], str]] = [
    ("avg@k", itemgetter("accuracy"), ".1%"),
    ("critical\npath", itemgetter("critical_path"), ".1f"),
    ("tokens\n/ path", lambda score: score["total_tokens"] / max(score["critical_path"], 1), ".2f"),
    ("truncated", truncated_share, ".1%"),
]

Align = Literal["left", "right"]


def evaluation_table(heading: str, evaluations: Mapping[str, Mapping[str, Any]]) -> Group:
    """Tabulate evaluations by row: their metrics, then their problem counts and statuses."""
    metrics = [[name, *_cells(result, _COLUMNS)] for name, result in evaluations.items()]
    coverage = [
        [name, *(cell(result) for cell in _COVERAGE.values())]
        for name, result in evaluations.items()
    ]
    notes = {_sampled(result): None for result in evaluations.values() if "sampling" in result}
    return Group(
        table([heading, *(title for title, _ in _COLUMNS.values())], metrics),
        table([heading, *_COVERAGE], coverage),
        *(Text(f"Accuracy is {note}.") for note in notes),
    )


def evaluation_pages(name: str, result: Mapping[str, Any]) -> Iterator[Table]:
    """Tabulate all that `eval --json` has, with a column for each baseline."""
    baselines = result.get("baselines", {})
    models = {name: result, **baselines}
    rows = [
        [title, *(styled(model[key], style) for model in models.values())]
        for key, (title, style) in _DETAILS.items()
        if key in result  # a run's scores have no times
    ]
    for k in [*result["pass_at"]][1:]:
        shares = (model["pass_at"].get(k) for model in models.values())
        rows.append([f"pass@{k}", *("" if share is None else f"{share:.1%}" for share in shares)])
    rows += [[title, *map(cell, models.values())] for title, cell in _COVERAGE.items()]
    if any("sampling" in model for model in models.values()):
        rows.append(["samples", *(str(model["samples"]) for model in models.values())])
        rows.append(["sampling", *map(describe_sampling, models.values())])
    yield table(["", *models], rows)
    gains = {label: baseline["comparison"] for label, baseline in baselines.items()}
    if gains:
        rows = [
            [title, *(with_interval(gain[key], style, scale) for gain in gains.values())]
            for key, (title, style, scale) in _GAINS.items()
            if key in next(iter(gains.values()))
        ]
        yield table(["against, with 95% intervals", *gains], rows)
    rows = [[level, *_cells(row, _BY_LEVEL)] for level, row in result["by_difficulty"].items()]
    yield table(["difficulty", *(title for title, _ in _BY_LEVEL.values())], rows)
    rows = [
        [f"{budget}", *(f"{model['budgets'][i][1]:.1%}" for model in models.values())]
        for i, (budget, _) in enumerate(result["budgets"])
    ]
    yield table(["accuracy within a latency of", *models], rows)


def score_table(scores: Mapping[str, Mapping[str, Any]]) -> Group:
    """Tabulate one model's evaluations on several benchmarks, and say how they were sampled."""
    by_sampling: dict[str, list[str]] = {}
    for label, score in scores.items():
        by_sampling.setdefault(describe_sampling(score), []).append(printable(label))
    notes = [f"{', '.join(labels)}: {sampling}." for sampling, labels in by_sampling.items()]
    if any(score.get("baselines") for score in scores.values()):
        notes.append(
            "A speed-up is that row's critical path over the model's, with its 95% interval."
        )
    return Group(table(*score_rows(scores)), *map(Text, notes))


def score_rows(scores: Mapping[str, Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return the titles and cells of `score_table`. Each baseline has a row under its benchmark."""
    rows = []
    for label, score in scores.items():
        is_whole = score.get("available") == score["problems"]
        count = str(score["problems"]) if is_whole else problem_count(score)
        rows.append([label, count, *_score_cells(score)])
        for name, baseline in score.get("baselines", {}).items():
            speed_up = with_interval(baseline["comparison"]["speed_up"])
            rows.append([f"  {name}", "", *_score_cells(baseline), speed_up])
    if len(scores) > 1:
        rows.append(["mean", "", *_mean_cells([*scores.values()])])
        for name in next(iter(scores.values())).get("baselines", {}):
            sides = [score.get("baselines", {}).get(name) for score in scores.values()]
            if all(sides):
                mean = fmean(side["comparison"]["speed_up"]["value"] for side in sides)
                rows.append([f"  {name}", "", *_mean_cells(sides), f"{mean:.2f}"])
    titles = ["benchmark", "n", "k", *(title for title, _, _ in _SCORES), "speed-up"]
    width = max(map(len, rows))
    return titles[:width], [row + [""] * (width - len(row)) for row in rows]


def retention_table(scores: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Table:
    """Tabulate every model's accuracy on every task, and its perplexity on every text."""
    sets = [*scores.values()][-1]
    rows = [
        [name, *(score_text(row[label]) if label in row else "" for label in sets)]
        for name, row in scores.items()
    ]
    titles = (f"{label}\n{score_kind(s)}\n{problem_count(s)}".strip() for label, s in sets.items())
    return table(["after", *titles], rows)


def benchmark_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = []
    for name, result in results.items():
        sides = [
            text
            for side in ("ours", "baseline")
            for text in (f"{result[side]:,.2f}", f"{result[f'{side}_spread']:.0%}")
        ]
        ratio, goal = result["ratio"], result["goal"]
        verdict = f"{goal} {'met' if ratio >= goal else 'missed'}" if goal else ""
        rows.append([name, *sides, result["unit"], f"{ratio:.2f}", verdict])
        rows += [[f"  {detail}", f"{value:,.2f}"] for detail, value in result["details"].items()]
    return table(["", "forkwise", "spread", "baseline", "spread", "unit", "ratio", "goal"], rows)


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], align: Align = "right") -> Table:
    """Build a table whose cells are plain text, never Rich markup."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(titles):
        result.add_column(Text(title), justify=align if i else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def as_text(tables: RenderableType) -> str:
    """Draw tables as plain text, for the `str` of a result."""
    console = Console(width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(tables)
    return "\n".join(line.rstrip() for line in captured.get().splitlines()).strip("\n")


def _sampled(result: Mapping[str, Any]) -> str:
    return f"avg@{result['samples']}, at {describe_sampling(result)}"


def _score_cells(score: Mapping[str, Any]) -> list[str]:
    return [str(score["samples"]), *(styled(value(score), style) for _, value, style in _SCORES)]


def _mean_cells(scores: Sequence[Mapping[str, Any]]) -> list[str]:
    columns = [([*map(value, scores)], style) for _, value, style in _SCORES]
    return ["", *(styled(None if None in each else fmean(each), style) for each, style in columns)]


def _cells(result: Mapping[str, Any], columns: Mapping[str, tuple[str, str]]) -> list[str]:
    return [styled(result[key], style) for key, (_, style) in columns.items()]
