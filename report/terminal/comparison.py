"""The paired differences between runs, for a terminal."""

from collections.abc import Sequence

from rich.table import Table

from forkwise.report.comparison import Pair
from forkwise.report.terminal.table import table


def differences_table(pairs: Sequence[Pair]) -> Table:
    rows = []
    for pair in pairs:
        cells = [cell.replace(" (", "\n(") for cell in pair.cells().values()]
        rows.append([f"{pair.ours}\n- {pair.theirs}", *(cells or ["other problems"])])
    return table(["", "accuracy, in points", "critical path", "tokens"], rows)
