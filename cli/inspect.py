"""The `inspect` command."""

import json
import logging
from collections.abc import Sequence
from typing import Annotated

import rich
from typer import Argument, Option

from forkwise.cli.options import Json, Overrides, TaskName
from forkwise.configs.load import override
from forkwise.console import printable, quiet_libraries
from forkwise.data import tool_calls
from forkwise.data.left_out import list_places
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.tool_rows import holds_tool_calls
from forkwise.data.packing import pack
from forkwise.data.problems import Problem, history_fields
from forkwise.data.response import Row
from forkwise.data.text import conclusion
from forkwise.data.tokenization import training_trace
from forkwise.data.trace import Thread, Trace, depth, widths
from forkwise.data.vocabulary import CHARACTERS
from forkwise.errors import UserError
from forkwise.launch.inputs.fit import fit_forks
from forkwise.launch.overrides import ModelAndTask, model_overrides
from forkwise.models.files import check_model_name
from forkwise.models.metadata import read_metadata
from forkwise.report.terminal.tokens import token_spans, token_table
from forkwise.stdout import result_stream
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import read_trace
from forkwise.tasks.task import Task, judge_replies, reader_of

_ROWS_SHOWN = 3

_log = logging.getLogger(__name__)


def inspect(
    file: Annotated[str, Argument(help="A file or a Hub dataset.")],
    overrides: Overrides = None,
    as_json: Json = False,
    task: TaskName = None,
    model: Annotated[str | None, Option(help="Show this model's tokens and loss mask.")] = None,
) -> None:
    """Show how a problem or trace file is read."""
    given, settings = override(ModelAndTask(), overrides or ()).task, model_overrides(overrides)
    if (settings and not model) or (given.options and not task):
        raise UserError(
            "inspect takes task.columns, task.options with --task, "
            "and threads and template with --model"
        )
    if model:
        check_model_name(model)
    task = task or (tool_calls.TASK if holds_tool_calls(file) else None)
    checker = load_task(task, given.options) if task else None
    problems = read_problems(file, reader_of(checker), given.columns)
    rows = _rows(problems, checker)
    if model:
        _add_tokens(rows, problems, model, settings, len(rows) if as_json else _ROWS_SHOWN)
    out = result_stream()
    if as_json:
        print(*map(json.dumps, rows), sep="\n", file=out)
        return
    for row in rows[:_ROWS_SHOWN]:
        fields = (printable(f"{key}: {value}") for key, value in row.items() if key != "spans")
        print(*fields, "", sep="\n", file=out)
        if model:
            rich.print(token_table(row["spans"]), file=out)
    traces = [row["widths"] for row in rows if "widths" in row]
    forked = sum(map(bool, traces))
    print(f"{len(rows)} problems, {len(traces)} with a trace, {forked} with a fork", file=out)
    if model:
        longest = max(row["context"] for row in rows)
        print(f"the longest needs a context of {longest} tokens", file=out)


def _rows(problems: Sequence[Problem], checker: Task | None) -> list[Row]:
    """Describe each problem and its trace, with the checker's verdict on that if there is one."""
    rows, conclusions = [*map(_row, problems)], dict[int, str]()
    for index, problem in enumerate(problems):
        if problem.text:
            root = read_trace(problem)
            rows[index] |= {"text": problem.text, "widths": widths(root), "depth": depth(root)}
            if checker and problem.has_gold():
                conclusions[index] = conclusion(root, CHARACTERS)
    if checker:
        asked = [problems[index] for index in conclusions]
        verdicts = judge_replies(checker, asked, [*conclusions.values()])
        for index, verdict in zip(conclusions, verdicts, strict=True):
            rows[index]["correct"] = verdict
    return rows


def _row(problem: Problem) -> Row:
    row = history_fields(problem.history) | {"question": problem.question, "answer": problem.answer}
    row |= {key: value for key in ("difficulty", "solution") if (value := getattr(problem, key))}
    if problem.fault:
        row["dropped"] = problem.fault
        _log.warning("%s: dropped a trace %s", problem.place(), problem.fault)
    return row


def _add_tokens(
    rows: list[Row], problems: Sequence[Problem], model: str, settings: list[str], shown: int
) -> None:
    """Tokenize each row with the tags, join and limits that a run would use. No weight is read."""
    from forkwise.models.context import context_length
    from forkwise.models.init import tagged_vocabulary

    quiet_libraries()
    inference = override((metadata := read_metadata(model)).inference, settings)
    config, vocabulary = tagged_vocabulary(model, inference.template)
    context, trained = context_length(config), bool(metadata.tasks)
    unset = {f"threads.{key}" for key in ("max_width", "max_depth", *["join"] * (not trained))}
    unset -= {setting.partition("=")[0] for setting in settings}
    fit_forks(inference.threads, [problems], unset)
    for number, (row, problem) in enumerate(zip(rows, problems, strict=True)):
        trace = Trace((), Thread(()))
        try:
            trace = Trace(vocabulary.conversation(problem.turns()), Thread(()))
            trace = (
                training_trace(problem, vocabulary, inference.threads) if problem.text else trace
            )
        except UserError as error:
            row["dropped"] = f"because {error}"
            _log.warning("%s: dropped because %s", problem.place(), error)
        needed = max(pack(trace).extent(), len(trace.prompt) + 1)
        row |= {"prompt_tokens": len(trace.prompt), "context": needed, "fits": needed <= context}
        if number < shown:
            row["spans"] = token_spans(trace, vocabulary)
    if long := [p.place() for p, row in zip(problems, rows, strict=True) if not row["fits"]]:
        _log.warning("%s: too long for the model's context of %d.", list_places(long), context)
