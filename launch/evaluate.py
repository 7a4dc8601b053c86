"""`forkwise.evaluate`, which checks its arguments and problems before it imports torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from forkwise.configs.load import override
from forkwise.configs.sampling import EvalSampling, sampling_of
from forkwise.configs.schema import Config, Eval
from forkwise.configs.validate import check_values
from forkwise.console import libraries_quieted
from forkwise.errors import UserError, explain
from forkwise.evals.baselines import Baseline, read_baseline
from forkwise.launch.inputs.eval_problems import EvalSettings, ProblemChooser, Problems
from forkwise.launch.overrides import check_strings, model_overrides, server_settings
from forkwise.launch.results import Benchmarks, Evaluation
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.files import check_model_name
from forkwise.storage.ownership import Output
from forkwise.tasks.held_out import BenchmarkSet
from forkwise.tasks.task import Task

if TYPE_CHECKING:
    from forkwise.engine.reasoner import Reasoner

ModelName = str | os.PathLike[str]  # a model's folder or Hub id, or a run's folder or result

_log = logging.getLogger(__name__)


@overload
def evaluate(
    model: ModelName | Reasoner,
    problems: Mapping[str, Problems],
    *settings: str,
    limit: int | None = ...,
    samples: int | Mapping[str, int] = ...,
    temperature: float | None = ...,
    top_p: float = ...,
    top_k: int = ...,
    baselines: Iterable[ModelName] = ...,
    task: str | Task | None = ...,
    seed: int = ...,
    batch_size: int = ...,
    server: str | None = ...,
    rollouts: str | Path | None = ...,
) -> Benchmarks: ...


@overload
def evaluate(
    model: ModelName | Reasoner,
    problems: Problems,
    *settings: str,
    limit: int | None = ...,
    samples: int = ...,
    temperature: float | None = ...,
    top_p: float = ...,
    top_k: int = ...,
    baselines: Iterable[ModelName] = ...,
    task: str | Task | None = ...,
    seed: int = ...,
    batch_size: int = ...,
    server: str | None = ...,
    rollouts: str | Path | None = ...,
) -> Evaluation: ...


def evaluate(
    model: ModelName | Reasoner,
    problems: Problems | Mapping[str, Problems],
    *settings: str,
    limit: int | None = None,
    samples: int | Mapping[str, int] = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    top_k: int = 0,
    baselines: Iterable[ModelName] = (),
    task: str | Task | None = None,
    seed: int = 0,
    batch_size: int = Eval.batch_size,
    server: str | None = None,
    rollouts: str | Path | None = None,
) -> Evaluation | Benchmarks:
    """Score a model and compare it with baselines, as `forkwise eval` does.

    `problems` is a task's name, a file, a Hub dataset, or `Problem`s or rows in memory. A mapping
    of names to such gives `Benchmarks`, and `samples` may then map the same names to numbers.
    """
    sources = dict(problems) if isinstance(problems, Mapping) else {"problems": problems}
    check_strings(settings)
    check_values(Config(seed=seed))
    if limit is not None and (type(limit) is not int or limit < 1):
        raise UserError(f"limit must be a whole number of at least 1, not {limit!r}")
    asked = Eval(batch_size=batch_size, temperature=temperature, top_p=top_p, top_k=top_k)
    counts = _sample_counts(samples, [*sources])
    samplings = {label: _sampling(replace(asked, samples=counts[label])) for label in sources}
    with _explained():
        others = _baselines(baselines)
        model = _model_folder(model) if isinstance(model, str | os.PathLike) else _reasoner(model)
        given, for_model = override(EvalSettings(), settings), model_overrides(settings)
        server_settings(for_model, server)
        name = model if isinstance(model, str) else model.name
        chooser = ProblemChooser(name, task, given, limit, seed)
        sets = {
            label: BenchmarkSet(chooser.choose(source, label), samplings[label])
            for label, source in sources.items()
        }
        output = _output(rollouts, sources.values()) if rollouts else None
        with libraries_quieted():
            from forkwise.evals.comparison import Comparison

            comparison = Comparison(sets, others, seed, batch_size, output)
            scored = comparison.run(model, for_model, server)
    results = {
        label: Evaluation.from_json(each.metrics, each.rollouts, each.baselines)
        for label, each in scored.items()
    }
    return Benchmarks(results) if isinstance(problems, Mapping) else results["problems"]


def _sample_counts(samples: int | Mapping[str, int], labels: list[str]) -> Mapping[str, int]:
    if not labels or not all(isinstance(label, str) for label in labels):
        raise UserError("problems: a dict maps one or more names to a file or a list each")
    if not isinstance(samples, Mapping):
        return dict.fromkeys(labels, samples)
    if set(samples) != set(labels):
        raise UserError(f"samples: give one number, or one for each of {', '.join(labels)}")
    return samples


def _sampling(asked: Eval) -> EvalSampling:
    check_values(asked)
    if asked.temperature == 0 and asked.samples > 1:  # as a sweep over temperatures may ask
        _log.warning("At a temperature of 0, the %d samples of a problem are alike.", asked.samples)
        return replace(sampling_of(replace(asked, samples=1), ""), samples=asked.samples)
    return sampling_of(asked, "")


def _baselines(given: Iterable[ModelName]) -> dict[str, Baseline]:
    baselines = {}
    for each in [given] if isinstance(given, str | os.PathLike) else given:
        if not isinstance(each, str | os.PathLike):
            raise UserError(f"baselines: give names or folders, not a {type(each).__name__}")
        name = os.fspath(each)
        baseline = read_baseline(name) if isinstance(each, str) else Baseline(name)
        is_model = baseline.model is not None
        baselines[name] = Baseline(_model_folder(name)) if is_model else baseline
    return baselines


def _model_folder(given: ModelName) -> str:
    """Check the name of a model. A run's folder stands for its final model."""
    name = os.path.expanduser(given)  # noqa: PTH111
    run = RunFolder(Path(name))
    if run.config.is_file() and run.model.is_dir() and not Path(name, "config.json").exists():
        name = str(run.model)
    check_model_name(name)
    return name


def _reasoner(model: object) -> Reasoner:
    from forkwise.engine.reasoner import Reasoner

    if not isinstance(model, Reasoner):
        wanted = "a folder, a Hub id, a Reasoner or a run's result"
        raise UserError(f"the model must be {wanted}, not a {type(model).__name__}")
    return model


def _output(file: str | Path, sources: Iterable[Any]) -> Output:
    path = Path(file).expanduser()
    for source in sources:
        if isinstance(source, str | Path) and path.resolve() == Path(source).expanduser().resolve():
            raise UserError(f"the rollouts would overwrite the problems in {source}")
    return Output(path)


@contextmanager
def _explained() -> Iterator[None]:
    """Raise as a `UserError` whatever else the user can fix, such as an unreadable file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or (message := explain(error)) is None:
            raise
        raise UserError(message) from error
