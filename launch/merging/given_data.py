"""The data of stages that were trained elsewhere: from the user's files, or from a model's task."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from forkwise.configs.schema import Columns
from forkwise.data.loaders.passages import read_passages
from forkwise.data.loaders.problems import read_problems
from forkwise.errors import UserError
from forkwise.launch.merging.stage_data import MOST_SCORED, Example, StageData, divide
from forkwise.models.metadata import read_metadata
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.splits import Split, sample_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

_FEWEST_ROWS = 8
_GENERATED = 1024  # problems of each task, of which the merge answers as many as it needs


def read_stage_data(source: str, model: Path, checked: int) -> StageData:
    """Read a file of problems or traces, or the paragraphs of a text, that `model` learned from.

    Answers are judged as maths, unless the model's latest task is another built-in one.
    """
    if Path(source).suffix.lower() in (".txt", ".md"):
        return _divided(source, read_passages(source), None, checked)
    trained_on = read_metadata(model).tasks
    name = next(reversed(trained_on), "math")
    task = _built_in(name, model) if name in BUILT_IN and name != "code" else None
    rows = read_problems(source, reader_of(task) if task else None, Columns())
    return _divided(source, [row for row in rows if not row.fault], task, checked)


def generated_data(model: Path, checked: int) -> tuple[Sequence[str], StageData | None]:
    """Name the tasks that `model` was trained on, and draw problems if all of them generate any."""
    names = [*read_metadata(model).tasks]
    tasks = [_built_in(name, model) for name in names if name in BUILT_IN]
    generating = [task for task in tasks if isinstance(task, ProceduralTask)]
    if not names or len(generating) < len(names):
        return names, None
    fitted = [
        row for each in generating for row in sample_problems(each, Split.TRAIN, _GENERATED, 0)
    ]
    Random(0).shuffle(fitted)
    judged = [(each, sample_problems(each, Split.VALIDATION, checked, 0)) for each in generating]
    return names, StageData(
        fitted, [row for _, rows in judged for row in rows[:MOST_SCORED]], judged
    )


def _divided(source: str, rows: Sequence[Example], task: Task | None, checked: int) -> StageData:
    if (count := len(set(rows))) < _FEWEST_ROWS:
        raise UserError(
            f"{source}: {_FEWEST_ROWS} or more different rows are needed, to fit on some and "
            f"check on others, and it has {count} that can be used."
        )
    return divide(rows, task, checked, Random(0))


def _built_in(name: str, model: Path) -> Task:
    """Load a task with its stored options. A model folder must never cause code to be run."""
    options = read_metadata(model).tasks.get(name, {})
    return load_task(name, {key: value for key, value in options.items() if key != "execute"})
