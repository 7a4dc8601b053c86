"""The `synth` command."""

from collections.abc import Iterator
from textwrap import indent
from typing import Annotated

from typer import Option

from forkwise.cli.options import Overrides, Recipe
from forkwise.configs.load import given_keys, load_config
from forkwise.console import console, printable
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.inputs.trial import Trial, try_teacher
from forkwise.launch.run import inherit_settings
from forkwise.launch.run_folder.resume import check_run, open_run
from forkwise.stdout import result_stream
from forkwise.tasks.synthesis.teacher.teaching import TaughtRow, count_pieces

_SHOWN_CHARACTERS = 600  # of the end of a reply that was of no use


def synth(
    recipe: Recipe,
    overrides: Overrides = None,
    rows: Annotated[
        int | None,
        Option("--try", min=1, metavar="N", help="Only show what the teacher makes of N rows."),
    ] = None,
) -> None:
    """Write only the traces of a recipe's SFT stages, and print their paths."""
    config = load_config(recipe, overrides or ())
    unset = inherit_settings(config, given_keys(recipe, overrides or ()))
    begun = check_run(config)
    if rows:
        for trial in try_teacher(config, unset, rows):
            _show(trial)
        return
    inputs = gather_inputs(config, begun, unset)
    with open_run(config, inputs, training=False) as folder:
        for name, stage in config.stages.items():
            if folder.trace_file(name).exists():
                print(folder.trace_file(name), file=result_stream())
            elif stage.kind == "sft":
                console.print(f"{name}: its traces come from the model, when `run` gets to it")


def _show(trial: Trial) -> None:
    for row in trial.teaching.rows:
        shown = printable("\n".join(_describe(row))).encode(errors="replace").decode()
        print(shown, end="\n\n", file=result_stream(), flush=True)
    synthesis = trial.teaching.synthesis()
    for line in trial.teaching.summary():
        console.print(f"{trial.stage} teacher: {line}")
    prompt, completion = trial.estimate()
    # Of the requests that the cache has answered, only whole replies are counted.
    about = "at least" if trial.teaching.saved.replies else "about"
    console.print(f"{trial.stage}: {synthesis}")
    console.print(
        f"At this rate, all {trial.all_rows:,} rows take {about} {prompt:,} prompt and "
        f"{completion:,} completion tokens. No trace file was written."
    )


def _describe(row: TaughtRow) -> Iterator[str]:
    fate = "kept with a fork" if row.has_fork() else "kept sequential"
    yield f"{row.problem.place()}: {f'dropped as a row {row.dropped}' if row.dropped else fate}"
    yield _field("question", row.problem.question)
    yield _field("answer", row.problem.answer)
    if row.attempt and row.attempt.fault:
        yield _field(f"attempt {row.attempt.number + 1}", _ending(row.attempt.text))
    if row.rewrite:
        yield _field("rewriting", count_pieces([row.rewrite]))
    if row.rewrite and row.rewrite.rejected:
        yield _field("rejected rewrite", _ending(row.rewrite.rejected))
    if not row.dropped:
        yield _field("trace", row.problem.text)


def _field(name: str, text: str) -> str:
    return f"  {name}: {indent(text, '    ').lstrip()}"


def _ending(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"...{text[-_SHOWN_CHARACTERS:]}"
