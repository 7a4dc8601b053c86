"""The model card of an export."""

from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from forkwise.data.response import Response
from forkwise.report.intervals import compare
from forkwise.report.record import RunRecord
from forkwise.report.rendering import render_template

_METRICS = ("accuracy", "critical_path", "total_tokens", "spawn_rate")


def model_card(
    run: RunRecord,
    location: str,
    metadata: dict[str, str],
    example: Response | None,
    ends: Collection[int],
    *,
    gguf: bool,
) -> str:
    """`metadata` has the base model and the licence. `ends` are the tokens that end a response."""
    first, last = run.comparable()[0], run.stages[-1]
    tested = run.config.tasks_of([*run.config.stages][-1])
    data = ", ".join(Path(t.test or t.train or t.name).name for t in tested.values())
    name = run.name if Path(location).is_absolute() else location.partition("/")[2]
    results = [
        EvalResult("text-generation", data, data, key, round(last.summary["eval"][key], 4))
        for key in _METRICS
    ]
    fields: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["forkwise", "parallel-reasoning", *["gguf"] * gguf],
        "model_name": name,
        "eval_results": results,
        **metadata,
    }
    return render_template(
        "card.md",
        header=ModelCardData(**fields).to_yaml(),  # type: ignore[arg-type]
        name=name,
        run=run,
        data=data,
        location=location,
        metadata=metadata,
        example=example,
        ends=sorted(ends),
        first=first,
        gain=compare(last.rollouts, first.rollouts),
        gguf=gguf,
        version=version("forkwise"),
    )
