"""Everything that a run reads, gathered and checked before any model loads."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.data.problems import Problem, write_rows
from forkwise.launch.console import console
from forkwise.launch.run_folder import RunFolder
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Problems
from forkwise.tasks.synthesis import synthesize
from forkwise.tasks.task import Task


@dataclass(frozen=True)
class Inputs:
    task: Task
    train: dict[str, list[Problem]]  # by stage; with traces for an SFT stage
    test: list[Problem]


def gather_inputs(config: Config) -> Inputs:
    if config.model.name is not None:
        check_model_name(config.model.name)
    task = load_task(config.task.name, config.task.options)
    problems = Problems(task, config.task)
    train = {}
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        if isinstance(stage, GrpoStage):
            train[name] = problems.train(stage.steps * stage.prompts, seed)
            continue
        assert isinstance(stage, SftStage)
        pool = problems.train(stage.steps * stage.batch_size, seed)
        synthesis = synthesize(task, pool, stage, config.threads.max_width, Random(seed))
        if not synthesis.traces:
            raise UserError(f"stages.{name} has nothing to train on: {synthesis}")
        console.print(f"{name}: {synthesis}")
        train[name] = synthesis.traces
    return Inputs(task, train, problems.test(config.eval.problems, config.seed))


def write_traces(config: Config, inputs: Inputs, folder: RunFolder) -> list[Path]:
    stages = [name for name, stage in config.stages.items() if isinstance(stage, SftStage)]
    for name in stages:
        rows = [
            {"question": p.question, "answer": p.answer, "text": p.text} for p in inputs.train[name]
        ]
        write_rows(folder.traces(name), rows)
    return [folder.traces(name) for name in stages]


def check_model_name(name: str) -> None:
    """Catch a mistyped folder at once, without asking the Hub for it."""
    path = Path(name)
    if path.exists():
        if not (path / "config.json").is_file():
            hint = f" Did you mean '{path / 'model'}'?" if (path / "model").is_dir() else ""
            raise UserError(f"{name} is not a model folder: it has no config.json.{hint}")
    elif not name or name.startswith((".", "/", "~")) or len(path.parts) > 2:
        raise UserError(f"{name}: no such model folder")
