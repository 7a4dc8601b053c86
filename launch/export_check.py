"""Checking that an exported model answers as the run's final model did."""

from pathlib import Path

from forkwise.configs.errors import UserError
from forkwise.data.problems import stored_turns
from forkwise.data.response import Response, thread_of
from forkwise.data.text import render
from forkwise.data.trace import Trace
from forkwise.launch.console import console
from forkwise.report.record import RunRecord

_CHECKED = 8  # of the final evaluation's answers
_ROUNDING = 0.25  # nats by which another device or number format may tip a choice


def check_reload(model: Path, record: RunRecord) -> Response | None:
    """Hold the copy to the run's last evaluation. Returns an answer of its own that forks."""
    from forkwise.engine.losses import greedy_gap
    from forkwise.engine.reasoner import Reasoner

    distinct = {stored_turns(row): row for row in record.stages[-1].rollouts}.values()
    rows = sorted(
        distinct, key=lambda r: (not r["widths"], not r["correct"], r["status"] != "complete")
    )
    rows, rules = rows[:_CHECKED], record.config.threads
    reasoner = Reasoner(model, *record.config.engine.as_settings())
    responses = reasoner.generate_batch(list(map(stored_turns, rows)))
    roots = [thread_of(row["ids"], rules) for row in rows]
    differing = [
        Trace(response.trace.prompt, root)
        for row, root, response in zip(rows, roots, responses, strict=True)
        if response.text != row["text"]
    ]
    stored = [render(root, reasoner.vocabulary) for root in roots]
    same_setup = reasoner.usage.threads == rules and stored == [row["text"] for row in rows]
    if differing and not (same_setup and greedy_gap(reasoner, differing) <= _ROUNDING):
        raise UserError(
            f"the final model gives other answers to {len(differing)} of {len(rows)} problems than "
            "in the run's last evaluation. Has a file of it been changed? Nothing is exported."
        )
    ties = f", but for near ties in {len(differing)}" if differing else ""
    console.print(f"reloaded, it repeats {len(rows)} of the run's answers{ties}")
    return next((response for response in responses if response.widths), None)
