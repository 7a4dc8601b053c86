"""The paired differences between runs, for a terminal."""

from collections.abc import Sequence

from rich.table import Table

from forkwise.report.comparison import Pair
from forkwise.report.terminal.table import table


def differences_table(pairs: Sequence[Pair]) -> Table:
    rows = [
        [f"{pair.ours} - {pair.theirs}", *(pair.cells().values() or ["the problems differ"])]
        for pair in pairs
    ]
    return table(["", "accuracy, in points", "critical path", "tokens"], rows)
