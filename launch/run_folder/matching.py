"""Finding what a new run can take from the run that `run.reuse` names. That run is only read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkwise.configs.schema import RETIRED_METHODS, Config
from forkwise.errors import UserError
from forkwise.launch.run_folder import fingerprints as prints
from forkwise.launch.run_folder.dependencies import (
    all_settings,
    differing,
    has_teacher,
    merge_settings,
    score_settings,
    stage_settings,
)
from forkwise.launch.run_folder.folder import RunFolder, merge_name, with_merges
from forkwise.launch.run_folder.history import merge_inputs, remembered_merge
from forkwise.launch.run_folder.integrity import model_damage

if TYPE_CHECKING:
    from forkwise.launch.inputs.gather import Inputs
    from forkwise.models.metadata import ModelMetadata

_FITTED = ("threads.", "latency.")  # the base model and the traces may yet change these
_CHOOSE_DATA = ("task", "threads.", "retention", "benchmarks", "eval.validation", "merge.step")


@dataclass(frozen=True)
class Reuse:
    source: RunFolder
    entries: dict[str, dict[str, Any]]  # the new run's first stages and merges, for its summary
    models: dict[str, Path]  # of those that the source still has
    initial: dict[str, dict[str, Any]]  # the starting model's scores that still hold
    metadata: ModelMetadata  # of the new run's starting model
    reason: str  # why the next stage or merge is not taken, if there is one


def open_source(config: Config) -> RunFolder | None:
    """Return the run to take stages from. A run that has begun has no more use for it."""
    folder = RunFolder(Path(config.run.dir))
    if not config.run.reuse or folder.begun():
        return None
    source = RunFolder(Path(config.run.reuse))
    if folder.root.resolve().is_relative_to(source.root.resolve()):
        raise UserError(f"run.reuse: {source.root} stays as it is, so choose a run.dir outside it")
    if not source.config.is_file():
        raise UserError(f"run.reuse: {source.root} is not a run folder: it has no config.yaml")
    return source


def likely_names(config: Config, source: RunFolder) -> list[str]:
    """Name the stages and merges that match as far as the settings alone can tell."""

    def changed(name: str, stage: str) -> list[str]:
        own = stage_settings if name == stage else merge_settings
        theirs, ours = _recorded(config, source, name, stage), own(config, stage)
        keys = [key for key in differing(theirs, ours) if not key.startswith("the ")]
        return [key for key in keys if not key.startswith(_FITTED)]

    return _leading(config, source, changed)[0]


def match(config: Config, inputs: Inputs, source: RunFolder) -> Reuse:
    """Find the leading stages and merges that the new run would make just as the source has."""
    names, reason = _leading(config, source, partial(_changed, config, inputs, source))
    from forkwise.launch.stages.initial import compare_initial_model

    if damage := model_damage(source, source.initial_model):
        raise _refusal(source, damage)
    metadata, part = compare_initial_model(config, inputs, source)
    if part:
        raise _refusal(source, f"the starting model differs in {part}")
    labels = _scored_alike(config, inputs, source)
    entries = {name: _entry(config, inputs, source, name, labels) for name in names}
    models = {name: model for name in names if (model := _model(source, name))}
    while lacking := _lacking(config, entries, models):
        reason = f"run.keep_models has removed {source.stage_model(lacking)}"
        if not (entries.popitem() and entries):
            raise _refusal(source, reason)
    kept = labels & config.retention.keys()
    initial = {
        part: {label: value for label, value in values.items() if label in kept}
        for part, values in source.initial().items()
    }
    models = {name: model for name, model in models.items() if name in entries}
    return Reuse(source, entries, models, initial, metadata, reason)


def _leading(
    config: Config, source: RunFolder, changed: Callable[[str, str], Sequence[str]]
) -> tuple[list[str], str]:
    """Name the stages and merges before the first that does not match, and give the reason."""
    names, finished, reason = list[str](), [*source.finished()], ""
    for at, name in enumerate(with_merges(config.stages)):
        stage = [*config.stages][at // 2]
        if source.planned()[at : at + 1] != [name]:
            reason = f"that run has no {name} at this place"
        elif keys := changed(name, stage):
            reason = f"{name} differs in {', '.join(keys)}"
        elif finished[at : at + 1] != [name]:
            reason = f"{name} has not finished there"
        elif (model := _model(source, name)) and (damage := model_damage(source, model)):
            reason = damage
        elif name == stage and has_teacher(config.stages[name]):
            traces = source.trace_file(name)
            if not traces.is_file() or source.output(traces).changed():
                reason = f"{traces} is missing or has changed"
        if reason:
            break
        names.append(name)
    if not names:
        raise _refusal(source, reason)
    return names, reason


def _recorded(config: Config, source: RunFolder, name: str, stage: str) -> prints.Fingerprint:
    own = stage_settings if name == stage else merge_settings
    recorded = prints.read_fingerprint(source, name) if name in source.begun() else {}
    # A stored config that names a removed method is read as if it named the default. Its `sum`
    # of a first stage has the default's weights, but not the moments that a later merge may read.
    method = source.finished().get(name, {}).get("merge", {}).get("method")
    is_read = name in (remembered_merge(config, each) for each in config.stages)
    made_by = {"merge.method": method} if method in RETIRED_METHODS or (method and is_read) else {}
    return own(source.stored_config(), stage) | recorded | made_by


def _changed(config: Config, inputs: Inputs, source: RunFolder, name: str, stage: str) -> list[str]:
    """List the settings and the data in which a stage or its merge differs from the source's."""
    theirs = _recorded(config, source, name, stage)
    if name != stage:
        return differing(theirs, prints.merge_fingerprint(config, inputs, stage))
    ours = prints.stage_fingerprint(config, inputs, name)
    if entry := source.finished().get(name):
        theirs = _known_without_record(inputs, name, entry, ours) | theirs
    keys = differing(theirs, ours)
    if settings := [key for key in keys if not key.startswith("the ")]:
        return settings
    before, now = all_settings(source.stored_config()), all_settings(config)
    if prints.PROBLEMS in keys:
        causes = [key for key in differing(before, now) if key.startswith(_CHOOSE_DATA)]
        keys += [f"perhaps through {', '.join(causes)}"] * bool(causes)
    elif entry and not inputs.is_borrowed and name in {*inputs.syntheses, *inputs.assigned}:
        # Only some budgets leave traces out, and a larger one keeps all that a smaller one does.
        kept = inputs.tokens.traces(name, config.threads.max_total_tokens)[0]
        if len(kept) != entry["traces"]["kept"]:
            keys.append("the traces that fit the model and threads.max_total_tokens")
    return keys


def _known_without_record(
    inputs: Inputs, name: str, entry: dict[str, Any], ours: prints.Fingerprint
) -> prints.Fingerprint:
    """Return the parts of `ours` that the summary confirms, for a stage with no fingerprint."""
    known = [prints.PROBLEMS] * (entry["data"] == inputs.digest(name))
    if assigned := inputs.assigned.get(name):
        count = entry["traces"]["kept"] + sum(entry["traces"]["dropped"].values())
        known += [prints.ASSIGNED] * assigned.accounts_for(inputs.train[name], count)
    return {key: ours[key] for key in known}


def _scored_alike(config: Config, inputs: Inputs, source: RunFolder) -> set[str]:
    """Label the held-out sets on which a model would score in the new run as it has there."""
    earlier, ours = source.stored_config(), prints.score_fingerprint(config, inputs)
    theirs = score_settings(earlier) | prints.read_fingerprint(source, prints.SCORES)
    if any(theirs[key] != value for key, value in score_settings(config).items()):
        return set()
    # With no fingerprint, the summary's digests tell, unless the user's own code judged.
    stages = source.finished().items()
    same = [n for n, e in stages if n in config.stages and e.get("data") == inputs.digest(n)]
    digests = source.initial()["data"]
    known = {label for name in same for label in config.tasks_of(name)}
    known |= {k for k in config.retention if digests.get(k) == inputs.held_out[k].digest()}
    known &= {*earlier.all_tasks(), *earlier.retention}

    def is_alike(label: str) -> bool:
        if (key := prints.set_key(label)) in theirs:
            return bool(theirs[key] == ours[key])
        *task, code = prints.judge_of(config, label)
        return label in known and not code and task == prints.judge_of(earlier, label)[:-1]

    return set(filter(is_alike, [*config.all_tasks(), *config.retention]))


def _entry(
    config: Config, inputs: Inputs, source: RunFolder, name: str, labels: set[str]
) -> dict[str, Any]:
    """Make the source's summary entry the new run's, with only the scores that still hold."""
    entry: dict[str, Any] = source.finished()[name] | {"reused": source.root.resolve().name}
    stage = next(each for each in config.stages if name in (each, merge_name(each)))
    if name == stage:
        entry["data"] = inputs.digest(name)  # which covers the test problems too
    rollouts = source.rollouts(name)
    is_whole = entry["eval"] and rollouts.is_file() and not source.output(rollouts).changed()
    dropped = {"benchmarks", "pruned"}
    if is_whole and labels >= config.tasks_of(stage).keys():
        entry["retention"] = {k: v for k, v in entry.get("retention", {}).items() if k in labels}
    else:
        entry["eval"] = None
        dropped |= {"retention", "answer_seconds"}
    return {key: value for key, value in entry.items() if key not in dropped}


def _model(source: RunFolder, name: str) -> Path | None:
    """Locate the source's weights of a stage or merge, which a plain merge has of its stage."""
    kept = source.finished().keys() - source.pruned()
    merge = source.finished().get(merge_name(name), {}).get("merge", {})
    is_plain = merge.get("method") in ("sum", "gcwm-activations") and "check" not in merge
    if name not in kept and is_plain and merge["step"] == 1:
        name = merge_name(name)
    return source.stage_model(name) if name in kept else None


def _lacking(config: Config, entries: dict[str, dict[str, Any]], models: dict[str, Path]) -> str:
    """Name a removed model that the new run would have to score, to merge or to go on from."""
    labels = {*config.all_tasks(), *config.retention}
    pending = [stage for stage in config.stages if merge_name(stage) not in entries]
    needed = {[*entries][-1], *(name for stage in pending for name in merge_inputs(config, stage))}
    needed |= {name for name, entry in entries.items() if labels - {*entry.get("retention", ())}}
    return next((name for name in entries if name in needed and name not in models), "")


def _refusal(source: RunFolder, reason: str) -> UserError:
    return UserError(
        f"run.reuse: no stage of {source.root} can be reused, since {reason}. "
        "To train from the start, leave run.reuse out"
    )
