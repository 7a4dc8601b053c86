"""The templates of the report and the model card, and how they write figures."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from forkwise.data.response import Row
from forkwise.tasks.code_blocks import fenced


def with_interval(estimate: Row, style: str = ".2f", scale: float = 1) -> str:
    value, *ends = (
        format(scale * number, style)
        for number in [estimate["value"], *(estimate["interval"] or ())]
    )
    return f"{value} ({' to '.join(ends)})" if ends else value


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
        "style": format,
        "with_interval": with_interval,
        "literal": repr,
        "markdown": lambda text: re.sub(r"[^\w\s.,:-]", r"\\\g<0>", " ".join(str(text).split())),
        "fenced": fenced,
    }
    return environment
