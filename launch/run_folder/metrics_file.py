"""A run's `metrics.jsonl`, which gains a row with each step."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from forkwise.errors import UserError
from forkwise.storage.files import versioned_json
from forkwise.storage.ownership import Output

_ROW_START = b'{"'


class MetricsFile:
    def __init__(self, output: Output) -> None:
        self._output, self._path = output, output.path

    def append(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            print(versioned_json({"stage": stage, "step": step, **metrics}), file=file)

    def rows(self, *, complete: bool) -> list[dict[str, Any]]:
        """Read every step's row. Unless the run is `complete`, a half-written last line is fine."""
        return [row for _, row in self._lines(complete)]

    def replace(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write all the rows of a run that has not begun, and so has none that count."""
        self._output.amend("".join(f"{versioned_json(row)}\n" for row in rows))

    def rewind(self, saved: Mapping[str, float]) -> set[tuple[str, int]]:
        """Drop the steps after each stage's last `saved` one, and return the others.

        Their weights were lost, so they will run again.
        """
        lines = self._lines(complete=False)
        kept = [(line, row) for line, row in lines if row["step"] <= saved.get(row["stage"], -1)]
        text = b"".join(line + b"\n" for line, _ in kept)
        if self._path.exists() and text != self._path.read_bytes():
            self._output.amend(text.decode())
        return {(row["stage"], row["step"]) for _, row in kept}

    def _lines(self, complete: bool) -> list[tuple[bytes, dict[str, Any]]]:
        *lines, last = (self._path.read_bytes() if self._path.exists() else b"").split(b"\n")
        # After a power cut, a file may end in zeros.
        if last and (complete or not _ROW_START.startswith(last.rstrip(b"\0")[:2])):
            lines.append(last)
        return [(line, self._parse(number, line)) for number, line in enumerate(lines, 1)]

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            row = json.loads(line.decode())
        except ValueError:
            row = None
        match row:
            case {"format_version": int(), "stage": str(), "step": int()}:
                return dict(row)
        raise UserError(
            f"{self._path} is damaged at line {number}. Delete that line, or move the file away: "
            "only the report's curves need it."
        )
