"""The command line. Each command checks its input before it imports torch."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import rich
import typer
from typer import Argument, Option

from forkwise.configs.errors import RankFailure, UserError, explain
from forkwise.configs.recipe import load_config, override
from forkwise.configs.schema import Eval, Usage
from forkwise.data.problems import read_problems, write_rows
from forkwise.data.trace import Status, depth, widths
from forkwise.launch.arguments import Json, Model, Overrides, Recipe, Seed, TaskName, Temperature
from forkwise.launch.console import console, progress_bar, quiet_libraries, show_warnings
from forkwise.launch.inputs import check_model_name, gather_inputs
from forkwise.launch.judging import choose_problems, split_settings
from forkwise.launch.merging import merge
from forkwise.launch.run_folder import check_run, open_run
from forkwise.launch.running import run
from forkwise.launch.speed import bench, calibrate
from forkwise.report.plan import plan_pages
from forkwise.report.table import evaluation_table
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis import is_solved, read_trace
from forkwise.tasks.task import reader_of

app = typer.Typer(
    help="Teach a language model when to split its reasoning into threads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_ROWS_SHOWN = 3


app.command()(run)


@app.command()
def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    as_json: Json = False,
    memory: Annotated[float | None, Option(min=0.001, max=1e6, help="Of one GPU, in GiB.")] = None,
) -> None:
    """Work out what a recipe needs on each device, and the best way to shard it."""
    config = load_config(recipe, overrides or ())
    from forkwise.launch.planning import gpu, model_config, report

    quiet_libraries()
    found = report(config, model_config(config), gpu(config, memory))
    if as_json:
        print(json.dumps(found))
    else:
        rich.print(*plan_pages(found), sep="\n")


@app.command()
def synth(recipe: Recipe, overrides: Overrides = None) -> None:
    """Write only the traces of a recipe's SFT stages, and print their paths."""
    config = load_config(recipe, overrides or ())
    inputs = gather_inputs(config, check_run(config))
    with open_run(config, inputs) as folder:
        for name, stage in config.stages.items():
            if folder.trace_file(name).exists():
                print(folder.trace_file(name))
            elif stage.kind == "sft":
                console.print(f"{name}: its traces come from the model, when `run` gets to it")


@app.command()
def inspect(
    file: Path, overrides: Overrides = None, as_json: Json = False, task: TaskName = None
) -> None:
    """Show how a problem or trace file is read."""
    others, options = split_settings(overrides or ())
    if others or (options and not task):
        raise UserError("the only settings of inspect are task.options, beside --task")
    checker = load_task(task, options) if task else None
    problems = read_problems(file, reader_of(checker))
    rows = []
    for problem in problems:
        row: dict[str, Any] = {"question": problem.question, "answer": problem.answer}
        if problem.fault:
            row["dropped"] = problem.fault
            console.print(f"warning: {problem.place()}: dropped a trace {problem.fault}")
        if problem.text:
            root = read_trace(problem)
            row |= {"text": problem.text, "widths": widths(root), "depth": depth(root)}
            if checker:
                row["correct"] = is_solved(checker, root, problem)
        rows.append(row)
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    for row in rows[:_ROWS_SHOWN]:
        print(*(f"{key}: {value}" for key, value in row.items()), sep="\n", end="\n\n")
    traces = [row["widths"] for row in rows if "widths" in row]
    print(f"{len(rows)} problems, {len(traces)} with a trace, {sum(map(bool, traces))} with a fork")


@app.command()
def generate(
    model: Model,
    question: str,
    overrides: Overrides = None,
    as_json: Json = False,
    temperature: Temperature = 0,
    seed: Seed = 0,
) -> None:
    """Answer one question, with threads."""
    check_model_name(model)
    if not question.strip():
        raise UserError("the question is empty")
    override(Usage(), overrides or ())
    from forkwise.engine.reasoner import Reasoner
    from forkwise.report.evaluation import response_row

    quiet_libraries()
    reasoner = Reasoner(model, *overrides or (), seed=seed)
    response = reasoner.generate(question, temperature=temperature)
    print(json.dumps(response_row(response)) if as_json else response.text)
    console.print(f"critical path {response.critical_path}, {response.total_tokens} tokens in all")
    if response.status is not Status.COMPLETE:
        console.print(f"warning: the response did not complete: {response.status}")


@app.command("eval")
def evaluate_model(
    model: Model,
    problems: Annotated[str, Argument(help="A task's name, or a file.")],
    overrides: Overrides = None,
    as_json: Json = False,
    limit: Annotated[int | None, Option(min=1, help="How many problems.")] = None,
    seed: Seed = 0,
    task: TaskName = None,
    rollouts: Annotated[Path | None, Option(dir_okay=False, help="Save every response.")] = None,
    temperature: Temperature = 0,
    batch_size: Annotated[int, Option(min=1, help="Problems decoded together.")] = Eval.batch_size,
) -> None:
    """Measure a model's accuracy, critical path and use of threads."""
    check_model_name(model)
    usage, options = split_settings(overrides or ())
    checker, chosen = choose_problems(model, problems, task, options, limit, seed)
    if rollouts and rollouts.resolve() == Path(problems).resolve():
        raise UserError(f"--rollouts would overwrite the problems in {problems}")
    from forkwise.engine.reasoner import Reasoner
    from forkwise.report.evaluation import evaluate, summarize

    quiet_libraries()
    if rollouts:
        rollouts.parent.mkdir(parents=True, exist_ok=True)
        rollouts.touch()  # a path that cannot be written fails now, not after the work
    reasoner = Reasoner(model, *usage, seed=seed)
    with progress_bar("eval") as update:
        rows = evaluate(
            reasoner,
            checker,
            chosen,
            batch_size=batch_size,
            temperature=temperature,
            progress=update,
        )
    if rollouts:
        write_rows(rollouts, rows)
    if as_json:
        print(json.dumps(summarize(rows)))
    else:
        rich.print(evaluation_table("model", {model: summarize(rows)}))


app.command()(merge)
app.command()(bench)
app.command()(calibrate)


def main() -> None:
    show_warnings()
    if sys.argv[1:] and sys.argv[1].startswith("--local_rank="):  # from DeepSpeed's launcher
        del sys.argv[1]
    try:
        app()
    except RankFailure as error:
        console.print(f"error: {error}. The same command goes on from the last checkpoint.")
        sys.exit(1)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        console.print(f"error: {message}")
        sys.exit(2)
