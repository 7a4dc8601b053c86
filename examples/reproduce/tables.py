"""Write the figures of results/*.json into the Markdown files.

Usage: python examples/reproduce/tables.py [FILE ...]

This replaces whatever stands between a line `<!-- results: NAME -->` and the next line
`<!-- end -->`. The names are those of layouts.py. By default it takes every Markdown file at the
repository's root and in docs/.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from layouts import BLOCKS, Block, Table

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "results"

OPENING = re.compile(r"^<!-- results: (\S+) -->$", re.MULTILINE)
_BLOCK = re.compile(rf"{OPENING.pattern}\n(?:(?!<!--).*\n)*<!-- end -->$", re.MULTILINE)


def markdown_files() -> list[Path]:
    return sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def with_tables(text: str, results: Path = RESULTS) -> str:
    """Return Markdown text with each of its blocks made again from the folder `results`."""
    names = OPENING.findall(text)
    if unknown := [name for name in names if name not in BLOCKS]:
        raise ValueError(f"'{unknown[0]}' is not a block. The blocks are {', '.join(BLOCKS)}.")
    if len(_BLOCK.findall(text)) != len(names):
        raise ValueError("a results block has no line `<!-- end -->`")
    return _BLOCK.sub(
        lambda m: f"<!-- results: {m[1]} -->\n{_render(BLOCKS[m[1]], results)}\n<!-- end -->", text
    )


def _render(block: Block, results: Path) -> str:
    if not (path := results / f"{block.script}.json").exists():
        command = f"python examples/reproduce/{block.script}.py {block.arguments}".strip()
        return f"This has not been measured with the present code. `{command}` measures it."
    stored = json.loads(path.read_bytes())
    figures = stored["figures"]
    parts = [_table(table, figures[table.name]) for table in block.tables if figures[table.name]]
    if block.shows_goals and stored["goals"]:
        outcomes = [[g, o if o == "met" else f"**{o}**"] for g, o in stored["goals"].items()]
        parts.append(_markdown([["Goal", "Outcome"], *outcomes]))
    return "\n\n".join([*parts, _caption(stored)])


def _table(table: Table, models: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [[table.corner, *models]]
    for label, key, style in table.fields:
        if not any(key in figures for figures in models.values()):
            raise ValueError(f"the table '{table.name}' has no '{key}'. Run its script again.")
        rows.append([label, *(_cell(figures.get(key), style) for figures in models.values())])
    return _markdown([*zip(*rows, strict=True)] if table.by_row else rows)


def _cell(value: Any, style: str) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case str():
            return f"`{value}`"
        case list():
            return ", ".join(_cell(item, style) for item in value)
    return format(value, style)


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in rows)
    return "\n".join([head, "|" + "---|" * len(rows[0]), *body])


def _caption(stored: Mapping[str, Any]) -> str:
    *first, last = map(str, stored["seeds"])
    seeds = f"seeds {', '.join(first)} and {last}" if first else f"seed {last}"
    device, threads = stored["hardware"]["device"], stored["hardware"]["threads"]
    return (
        f"Measured by `{stored['command']}` with {seeds}, "
        f"on {device} with {threads} CPU thread{'s' * (threads != 1)}."
    )


def main(files: Sequence[Path]) -> None:
    for file in files or markdown_files():
        try:
            before = file.read_text(encoding="utf-8")
            after = with_tables(before)
        except (OSError, ValueError) as error:
            sys.exit(f"{file}: {error}")
        if after != before:
            file.write_text(after, encoding="utf-8")
            print(f"updated {file}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
