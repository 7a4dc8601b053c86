"""A merge's conflict report, as JSON and as an SVG heat map of layers by kinds of matrix."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from html import escape
from statistics import fmean
from typing import TYPE_CHECKING, Any

from forkwise.merge.conflicts import Conflict
from forkwise.storage.files import versioned_json

if TYPE_CHECKING:
    from forkwise.merge.methods.continual import Method

Row = Mapping[str, Any]
Cell = tuple[str, int]  # a kind of matrix, and a layer

_CELL, _LINE, _GAP, _LETTER = 14, 20, 28, 7  # pixels
_PANEL = 16 * _CELL  # the least width, which fits a panel's title
_PALE, _DEEP = (241, 245, 249), (153, 27, 27)
_NUMBER = re.compile(r"(?<![^.])\d+\.")


def conflict_files(
    method: Method, step: float, conflicts: Sequence[Conflict], checks: Sequence[Row] = ()
) -> dict[str, str]:
    """Return the text of each file of a conflict report, by file name."""
    rows = [asdict(conflict) for conflict in conflicts]
    values: dict[str, Any] = {
        "method": method.name,
        "memory": method.memory,
        "step": step,
        "rows": rows,
    }
    values |= {"checks": checks} if checks else {}
    report = versioned_json(values, indent=1) + "\n"
    return {"conflicts.json": report, "conflicts.svg": heat_map(rows)}


def heat_map(rows: Sequence[Row]) -> str:
    """Draw a row of panels for each stage. Experts of one layer share a cell, as their mean."""
    cells: dict[str, dict[Cell, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        cells[row["stage"]][_cell_of(row["matrix"])].append(row)
    used = {cell for stage in cells.values() for cell in stage}
    kinds, layers = sorted({kind for kind, _ in used}), max(layer for _, layer in used) + 1
    left = _LETTER * max(map(len, kinds)) + _GAP
    panel, band = max(layers * _CELL, _PANEL) + _GAP, len(kinds) * _CELL + 3 * _LINE + _GAP

    shapes, columns = [], max(len([*_panels(stage)]) for stage in cells.values())
    for number, (stage, stage_cells) in enumerate(cells.items()):
        top = number * band + 2 * _LINE + _CELL
        shapes.append(_text(_CELL, top - _LINE - 8, stage, 'font-weight="bold"'))
        for line, kind in enumerate(kinds, start=1):
            shapes.append(_text(left - 6, top + line * _CELL - 3, kind, 'text-anchor="end"'))
        for column, (title, values) in enumerate(_panels(stage_cells)):
            shapes += _panel(left + column * panel, top, title, values, kinds, layers)
    width, height = left + columns * panel, len(cells) * band
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _cell_of(matrix: str) -> Cell:
    """Find a matrix's cell: `model.layers.3.mlp.up_proj.weight` gives `mlp.up_proj` and 3."""
    layer = _NUMBER.search(matrix)
    kind = _NUMBER.sub("", matrix[layer.end() :] if layer else matrix).removesuffix(".weight")
    return (kind, int(layer[0][:-1])) if layer else (f"({kind})", 0)


def _panels(cells: Mapping[Cell, Sequence[Row]]) -> Iterator[tuple[str, dict[Cell, float]]]:
    for key in ("conflict", "gate", "kept", "removed"):
        values = {
            cell: [r[key] for r in rows if r.get(key) is not None] for cell, rows in cells.items()
        }
        known = {cell: fmean(each) for cell, each in values.items() if each}
        if known or key in ("conflict", "gate"):
            yield key, known
    sizes = {
        cell: fmean(row["update"] / row["weight"] if row["weight"] else 0 for row in rows)
        for cell, rows in cells.items()
    }
    yield "update / weight", sizes


def _panel(
    left: int, top: int, title: str, values: Mapping[Cell, float], kinds: Sequence[str], layers: int
) -> Iterator[str]:
    if not values:
        yield _text(
            left, top - 6, "conflict: not measured" if title == "conflict" else f"no {title}"
        )
        return
    pale, deep = sorted(
        [min(values.values()), max(values.values())], reverse=title in ("gate", "kept")
    )
    yield _text(left, top - 6, f"{title}: {pale:.2g} (pale) to {deep:.2g}")
    for (kind, layer), value in values.items():
        share = (value - pale) / (deep - pale) if deep != pale else 0
        colour = ",".join(f"{a + share * (b - a):.0f}" for a, b in zip(_PALE, _DEEP, strict=True))
        yield (
            f'<rect x="{left + layer * _CELL}" y="{top + kinds.index(kind) * _CELL}" '
            f'width="{_CELL - 1}" height="{_CELL - 1}" fill="rgb({colour})">'
            f"<title>{escape(kind)}, layer {layer}: {value:.3g}</title></rect>"
        )
    for layer in range(0, layers, 5):
        yield _text(left + layer * _CELL + 2, top + (len(kinds) + 1) * _CELL, str(layer))


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
