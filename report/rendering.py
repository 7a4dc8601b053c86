"""Rendering the templates of the report and the model card, and formatting their metrics."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from forkwise.configs.sampling import describe_sampling
from forkwise.data.response import Row
from forkwise.evals.metrics import complete_share, malformed_share, truncated_share
from forkwise.tasks.builtin.code.blocks import fenced

_NO_VALUE = "n/a"  # the accuracy of answers that have no gold


def styled(value: float | None, style: str) -> str:
    return _NO_VALUE if value is None else format(value, style)


def percent(share: float | None) -> str:
    return styled(share, ".1%")


def problem_count(metrics: Mapping[str, Any]) -> str:
    """Say how many problems or passages were scored, as "64 of 500" if they come from a file."""
    count = str(metrics.get("problems") or metrics.get("passages") or "")
    if "available" in metrics:
        count += f" of {metrics['available']}"
    return f"{count}, trained on" if metrics.get("trained_on") else count


def score_kind(score: Mapping[str, Any]) -> str:
    """Return the key under which a retention score has its value."""
    return "perplexity" if "perplexity" in score else "accuracy"


def score_text(score: Mapping[str, Any]) -> str:
    """Format a retention score, with the share of truncated answers if there were any."""
    if "perplexity" in score:
        return f"{score['perplexity']:.2f}"
    truncated = score.get("truncation_rate")
    return percent(score["accuracy"]) + (f" ({percent(truncated)} truncated)" if truncated else "")


def with_interval(estimate: Row, style: str = ".2f", scale: float = 1) -> str:
    if estimate["value"] is None:
        return _NO_VALUE
    numbers = [estimate["value"], *(estimate["interval"] or ())]
    value, *bounds = (format(scale * number, style) for number in numbers)
    return f"{value} ({' to '.join(bounds)})" if bounds else value


def shorten(text: str, limit: int) -> str:
    """Keep about `limit` characters of a text: its start, and its end, where the answer is."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def sampling_text(metrics: Mapping[str, Any]) -> str:
    """Say how an evaluation answered, as in "8 answers each (temperature 0.6)"."""
    count = f"{samples} answers" if (samples := metrics.get("samples", 1)) > 1 else "one answer"
    return f"{count} each ({describe_sampling(metrics)})"


def render_template(name: str, /, **values: object) -> str:
    return _environment().get_template(name).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("forkwise.report"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "style": styled,
        "percent": percent,
        "count": problem_count,
        "complete": complete_share,
        "truncated": truncated_share,
        "malformed": malformed_share,
        "score_kind": score_kind,
        "score_text": score_text,
        "with_interval": with_interval,
        "shorten": shorten,
        "sampling": sampling_text,
        "literal": repr,
        "markdown": lambda text: re.sub(r"[^\w\s.,:-]", r"\\\g<0>", " ".join(str(text).split())),
        "fenced": fenced,
    }
    return environment
