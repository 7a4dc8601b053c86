"""What `forkwise.run` returns. Printing it gives the tables of the `run` command."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rich.console import Group, RenderableType

from forkwise.configs.schema import Config, Threads
from forkwise.data.response import Row
from forkwise.errors import UserError
from forkwise.launch.results import Benchmarks, Evaluation
from forkwise.launch.run_folder.benchmarks import stored_scores
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.rollouts import StoredRollouts
from forkwise.report.terminal.table import as_text, evaluation_table, retention_table


@dataclass(frozen=True)
class StageResult:
    """A training stage or a merge of a finished run."""

    kind: str  # sft, grpo or merge
    model: Path | None  # None once `run.keep_models` has removed it
    evaluation: Evaluation  # on the test problems of the stage's own tasks
    seconds: float
    metrics: list[Row] = field(repr=False)  # its rows of metrics.jsonl


@dataclass(frozen=True, repr=False)
class RunResult:
    """A finished run. As a path, it stands for its final model."""

    folder: Path
    model: Path
    report: Path
    config: Config
    stages: dict[str, StageResult]  # each stage, followed by its merge
    retention: dict[str, dict[str, Row]]  # by model, and then by task or retention set
    benchmarks: Benchmarks
    _summary: Row = field(compare=False)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the result of the finished run in a folder."""
        folder = RunFolder(Path(path).expanduser().absolute())
        config, finished = folder.stored_config(), folder.finished()
        evaluated = [name for name, stage in finished.items() if stage["eval"]]
        if evaluated != folder.planned() or folder.in_progress.exists():  # as on its benchmarks
            raise UserError(f"the run in {path} is not finished. Its `run` command goes on.")
        metrics, rules = folder.metrics_file().rows(complete=True), config.threads
        stages = {
            name: StageResult(
                stage["kind"],
                None if stage.get("pruned") else folder.stage_model(name),
                _evaluation(folder, stage["eval"], folder.rollouts(name), rules),
                stage["seconds"],
                [row for row in metrics if row["stage"] == name],
            )
            for name, stage in finished.items()
        }
        benchmarks = {
            label: _evaluation(folder, score, folder.root / score["rollouts"], rules)
            for label, score in stored_scores(config, folder).items()
        }
        paths = folder.root, folder.model, folder.report
        summary = json.loads(folder.summary.read_bytes())
        return cls(*paths, config, stages, folder.scores(), Benchmarks(benchmarks), summary)

    @property
    def evaluation(self) -> Evaluation:
        """The final model's score on the test problems of the last stage."""
        return [*self.stages.values()][-1].evaluation

    def to_json(self) -> Row:
        """Return the content of the run's `summary.json`."""
        return deepcopy(self._summary)

    def __fspath__(self) -> str:
        return str(self.model)

    def __repr__(self) -> str:
        names = f"stages={[*self.stages]}, benchmarks={[*self.benchmarks]}"
        return f"RunResult(folder={str(self.folder)!r}, {names}, evaluation={self.evaluation!r})"

    def __rich__(self) -> RenderableType:
        evaluations = {name: stage.evaluation.to_json() for name, stage in self.stages.items()}
        tables: list[RenderableType] = [evaluation_table("stage", evaluations)]
        if any(len(scores) > 1 for scores in self.retention.values()):
            tables.append(retention_table(self.retention))
        if self.benchmarks:
            tables.append(self.benchmarks)
        return Group(*tables)

    def __str__(self) -> str:
        return as_text(self)


def _evaluation(folder: RunFolder, score: Row, file: Path, rules: Threads) -> Evaluation:
    count = score["problems"] * score["samples"]
    theirs = {
        name: StoredRollouts(folder.root / baseline["rollouts"], count, rules)
        for name, baseline in score.get("baselines", {}).items()
    }
    return Evaluation.from_json(score, StoredRollouts(file, count, rules), theirs)
