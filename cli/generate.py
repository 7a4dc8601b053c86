"""The `generate` command."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

from rich.console import Console
from rich.live import Live
from typer import Argument, Option

from forkwise.cli.options import Json, Model, Overrides, Seed, ServerUrl, TopK, TopP
from forkwise.console import console, quiet_libraries
from forkwise.data.problems import Problem
from forkwise.data.response import stored_tree
from forkwise.data.trace import Status, Thread
from forkwise.engine.episode import sampling_temperature
from forkwise.errors import UserError
from forkwise.launch.overrides import server_settings
from forkwise.models.files import check_model_name
from forkwise.report.terminal.live import side_by_side
from forkwise.stdout import result_stream

_FRAME_SECONDS = 0.05
_TEMPERATURE = "The sampling temperature. By default 0 (greedy), or 1 with --top-p or --top-k."


def generate(
    model: Model,
    question: Annotated[str, Argument(help="The question to answer.")],
    overrides: Overrides = None,
    as_json: Json = False,
    temperature: Annotated[float | None, Option(min=0, help=_TEMPERATURE)] = None,
    top_p: TopP = 1.0,
    top_k: TopK = 0,
    seed: Seed = 0,
    server: ServerUrl = None,
) -> None:
    """Answer one question. A terminal shows the threads side by side as they are written."""
    check_model_name(model)
    if not question.strip():
        raise UserError("the question is empty")
    if question != question.encode(errors="replace").decode():
        raise UserError("the question is not UTF-8 text")
    temperature = sampling_temperature(temperature, top_p, top_k)
    remote = server_settings(overrides, server)
    from forkwise.engine.reasoner import Reasoner

    quiet_libraries()
    reasoner = Reasoner(model, *(overrides or ()), server=remote, seed=seed)
    reasoner.check_prompts([Problem(question, "", source="the question")])
    answer = partial(reasoner.generate, question, temperature=temperature, top_p=top_p, top_k=top_k)
    if as_json or not result_stream().isatty():
        response = answer()
        text = json.dumps(response.to_json()) if as_json else response.text
        print(text, file=result_stream())
    else:
        with Live(console=Console(file=result_stream()), auto_refresh=False) as live:
            next_frame = 0.0

            def show(tree: Thread) -> None:
                view = side_by_side(stored_tree(tree, reasoner.vocabulary), live.console.width)
                live.update(view, refresh=True)

            def watch(so_far: Callable[[], Thread]) -> None:
                nonlocal next_frame
                if time.monotonic() >= next_frame:
                    show(so_far())
                    next_frame = time.monotonic() + _FRAME_SECONDS

            response = answer(watch=watch)
            show(response.trace.root)
    console.print(f"critical path {response.critical_path}, {response.total_tokens} tokens in all")
    if response.status is not Status.COMPLETE:
        console.print(f"warning: the response did not complete: {response.status}")
