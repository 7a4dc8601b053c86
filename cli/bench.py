"""The `bench` and `calibrate` commands, which time this machine."""

import json
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import rich
from typer import Argument, Exit, Option

from forkwise.bench.names import ENTRIES, GOAL_SHAPE, INSTALL_PEER, PROMPT_TOKENS
from forkwise.cli.options import Json, Overrides
from forkwise.configs.load import override
from forkwise.configs.schema import Engine, InferenceConfig, Threads
from forkwise.console import console, progress_bar, quiet_libraries
from forkwise.errors import UserError, suggest
from forkwise.models.files import check_model_name
from forkwise.models.metadata import read_metadata
from forkwise.models.shapes import SHAPES
from forkwise.report.terminal.table import benchmark_table
from forkwise.stdout import result_stream

_NAMES = f"Benchmarks to run ({', '.join(ENTRIES)}), and settings as engine.key=value."
_MODEL = f"A model folder, a Hub id, or random weights of a shape: {', '.join(SHAPES)}."


@dataclass
class _BenchSettings:
    engine: Engine = field(default_factory=Engine)


@dataclass
class _CalibrateSettings(_BenchSettings):
    threads: Threads = field(default_factory=Threads)


def bench(
    names: Annotated[list[str] | None, Argument(help=_NAMES)] = None,
    as_json: Json = False,
    model: Annotated[str, Option(help=_MODEL)] = GOAL_SHAPE,
    repeats: Annotated[int, Option(min=1, help="How many times to time each side.")] = 3,
    prompt_tokens: Annotated[
        int, Option(min=1, max=16384, help="The length of the prompts that threads follow.")
    ] = PROMPT_TOKENS,
) -> None:
    """Time forkwise against its baselines."""
    engine = override(_BenchSettings(), [name for name in names or () if "=" in name]).engine
    chosen = _choose_benchmarks([name for name in names or () if "=" not in name])
    _check_model(model)
    from forkwise.bench.subject import Subject
    from forkwise.bench.timing import Mismatch

    quiet_libraries()
    subject, results = Subject(model, engine, repeats, prompt_tokens), {}
    console.print(subject.describe())
    try:
        for name in chosen:
            with progress_bar(name) as subject.progress:
                result = import_module(f"forkwise.bench.{name}").measure(subject)
            results[name] = asdict(result) | {"goal": subject.goal(name)}
    except Mismatch as error:
        console.print(f"error: {name}: {error}")
        raise Exit(1) from error
    finally:  # a benchmark takes minutes, so print those that finished even after a failure
        if results and as_json:
            print(json.dumps(results), file=result_stream())
        elif results:
            rich.print(benchmark_table(results), file=result_stream())


def calibrate(
    model: Annotated[str, Argument(help=_MODEL)], overrides: Overrides = None, as_json: Json = False
) -> None:
    """Fit the latency settings to this machine, and print them for `run`."""
    override(_CalibrateSettings(), overrides or ())
    _check_model(model)
    stored = InferenceConfig() if model in SHAPES else read_metadata(model).inference
    inference = override(stored, overrides or ())
    from forkwise.bench import calibration
    from forkwise.bench.subject import Subject

    quiet_libraries()
    subject = Subject(model, inference.engine)
    console.print(subject.describe())
    with progress_bar("calibrate") as subject.progress:
        fitted = calibration.calibrate(subject, inference.threads)
    console.print(
        f"a step takes {fitted.step_seconds * 1000:.3g} ms; "
        f"held-out traces are predicted within {fitted.median_error:.1%} at the median"
    )
    values = asdict(fitted)
    settings = [f"latency.{key}={values[key]}" for key in asdict(inference.latency)]
    print(json.dumps(values) if as_json else " ".join(settings), file=result_stream())


def _choose_benchmarks(names: list[str]) -> list[str]:
    for name in names:
        if name not in ENTRIES:
            raise UserError(f"unknown benchmark '{name}'. {suggest(name, ENTRIES)}")
    if "peer" in names and not (find_spec("llama_cpp") and find_spec("gguf")):
        raise UserError(f"the benchmark 'peer' needs llama.cpp, built for this CPU. {INSTALL_PEER}")
    return list(dict.fromkeys(names)) or [name for name in ENTRIES if name != "peer"]


def _check_model(model: str) -> None:
    if model not in SHAPES:
        check_model_name(model)
