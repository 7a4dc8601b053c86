"""The model card of an export, which reveals nothing of the user's machine or files."""

import re
from collections.abc import Collection
from importlib.metadata import version

from huggingface_hub import EvalResult, ModelCardData

from forkwise.configs.hub_ids import DatasetId, parse_dataset_id
from forkwise.configs.schema import Export, TaskConfig
from forkwise.data.response import Response
from forkwise.evals.bootstrap import compare
from forkwise.evals.metrics import truncated_share
from forkwise.report.record import RunRecord, StageRecord
from forkwise.report.rendering import problem_count, render_template
from forkwise.tasks.registry import BUILT_IN

_METRICS = ("accuracy", "critical_path", "total_tokens", "spawn_rate")
_PRIVATE = "private data"
_QUESTION = "What is 17 * 24 + 38 * 19?"  # for the snippets, where no test problem may be quoted


def model_card(
    run: RunRecord,
    export: Export,
    metadata: dict[str, str],
    public: Collection[str],
    ends: Collection[int],
) -> str:
    """Write the card of a finished run.

    `metadata` has the base model and the licence, `public` the Hub datasets that may be named, and
    `ends` the tokens that end a response.
    """
    first, last = run.comparable()[0], run.stages[-1]
    tasks = run.config.tasks_of([*run.config.stages][-1]).values()
    data = ", ".join(dict.fromkeys(_data_name(task, public) for task in tasks))
    example = _example(last) if all(map(_is_generated, tasks)) else None
    base = metadata.get("base_model", "model").rpartition("/")[2]
    name = export.repo.partition("/")[2] if export.repo else f"forkwise-{base}"
    metrics = last.summary["eval"]
    values = {key: metrics[key] for key in _METRICS} | {"truncation_rate": truncated_share(metrics)}
    title = f"{data} ({problem_count(metrics)})"
    # The Hub refuses a card whose dataset's type does not have the form of an id.
    dataset = parse_dataset_id(data) or DatasetId("forkwise-" + re.sub(r"\W+", "-", data))
    results = [
        EvalResult(
            "text-generation",
            dataset.repo,
            title,
            key,
            round(value, 4),
            dataset_config=dataset.config,
            dataset_split=dataset.split,
            dataset_revision=dataset.revision,
        )
        for key, value in values.items()
        if value is not None
    ]
    fields: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["forkwise", "parallel-reasoning", *["gguf"] * export.gguf],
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
        location=export.repo or ".",
        metadata=metadata,
        example=example,
        question=example.question if example else _QUESTION,
        ends=sorted(ends),
        first=first,
        gain=compare(last.outlines, first.outlines),
        gguf=export.gguf,
        version=version("forkwise"),
    )


def _is_generated(task: TaskConfig) -> bool:
    """Whether forkwise generated the problems. A user's own task may take them from anywhere."""
    return task.name in BUILT_IN and not (task.test or task.train)


def _data_name(task: TaskConfig, public: Collection[str]) -> str:
    if _is_generated(task):
        return task.name
    return source if (source := task.test or task.train or "") in public else _PRIVATE


def _example(stage: StageRecord) -> Response:
    """Pick the first response that forks, is correct and is complete, or the nearest to that."""
    ranks = [
        (bool(r.response.widths), bool(r.correct), r.response.status == "complete")
        for r in stage.outlines
    ]
    return stage.rollouts[ranks.index(max(ranks))].response
