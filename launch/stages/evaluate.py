"""Evaluating a run's models on test data: each stage's own tasks, and the retention sets."""

import math
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from forkwise.configs.sampling import sampling_of
from forkwise.console import progress_bar
from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.evals.evaluate import evaluate, score, write_rollouts
from forkwise.evals.likelihood import text_loss
from forkwise.evals.metrics import accuracy, endings
from forkwise.launch.stages.context import RunContext
from forkwise.tasks.held_out import ProblemSet, coverage

Scores = dict[str, Row]  # by label: an accuracy or a perplexity, and what it was measured on


def score_initial(run: RunContext) -> None:
    stored = run.folder.initial()
    labels = [label for label in run.config.retention if label not in stored["retention"]]
    if labels:
        scores = _score(run, "initial", run.folder.initial_model, labels)[0]
        digests = {label: run.inputs.held_out[label].digest() for label in labels}
        run.folder.record_initial(retention=scores, data=digests)


def score_stage(run: RunContext, name: str, stage: str) -> None:
    """Evaluate the model `name`, which is `stage` or its merge, on the sets that it still lacks."""
    finished = run.folder.finished()
    stored, own = finished[name], run.inputs.own[stage]
    output = run.folder.output(run.folder.rollouts(name))
    known = stored.get("retention", {})
    missing = [label for label in run.inputs.held_out if label not in known]
    if stored["eval"] is not None and not missing:
        return
    fields: dict[str, Any]
    if stored["eval"] is not None:
        added = finished[stage]["retention"] if _is_identity_merge(stored) else None
        fields = {"retention": added or known | _score(run, name, run.model(name), missing)[0]}
    elif _is_identity_merge(stored):
        with output.file() as draft:
            shutil.copyfile(run.folder.rollouts(stage), draft)
        fields = {key: finished[stage][key] for key in ("eval", "retention", "answer_seconds")}
    else:
        scores, rollouts, max_tokens = _score(run, name, run.model(name), run.inputs.held_out)
        own_rollouts = [rollout for label in own for rollout in rollouts[label]]
        with output.file() as draft:
            write_rollouts(draft, own_rollouts)
        metrics = score(own_rollouts, [*own.values()], sampling_of(run.config.eval), max_tokens)
        seconds = fmean(rollout.response.seconds for rollout in own_rollouts)
        fields = {"eval": metrics, "retention": scores, "answer_seconds": seconds}
    if "eval" in fields:
        run.tracker.log_evaluation(stage, name, fields["eval"])
        run.tracker.log_model(stage, name, run.model(name), fields["eval"])
    run.folder.record(name, **fields)


def _is_identity_merge(stored: Mapping[str, Any]) -> bool:
    merge = stored.get("merge", {})
    return (merge.get("step"), merge.get("correction")) == (1, 0)


def _score(
    run: RunContext, name: str, model: Path, labels: Collection[str]
) -> tuple[Scores, dict[str, list[Rollout]], int]:
    """Evaluate a model on the labelled sets. Returns scores, rollouts and its token limit."""
    run.begin()
    reasoner, scores, rollouts = run.reasoner(model), dict[str, Row](), {}
    sampling = sampling_of(run.config.eval)
    decoding = asdict(sampling) | {"batch_size": run.config.eval.batch_size}
    for label in labels:
        reasoner = reasoner.using(seed=run.config.seed)  # so that no set's samples follow another's
        held_out = run.inputs.held_out[label]
        if not isinstance(held_out, ProblemSet):
            scores[label] = {
                "perplexity": math.exp(text_loss(reasoner, held_out.test)),
                "passages": len(held_out.test),
                "available": held_out.available,
            }
            continue
        with progress_bar(f"eval {name}" + f" on {label}" * (len(labels) > 1)) as update:
            task, test = held_out.task, held_out.test
            rollouts[label] = evaluate(reasoner, task, test, progress=update, **decoding)
        scores[label] = {
            "accuracy": accuracy(rollouts[label]),
            "truncation_rate": endings(rollouts[label])["truncation_rate"],
            "problems": len(held_out.test),
            **coverage([held_out]),
            **sampling.stored(),
        }
    return scores, rollouts, reasoner.inference.threads.max_tokens
