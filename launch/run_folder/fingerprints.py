"""A record of all that each stage and merge was made from, by which another run can reuse it.

`config.yaml` cannot tell that. It may change on a resume, and names files without their content.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkwise.configs.schema import AUTO, Config, GrpoStage, SftStage
from forkwise.data.problems import Problem
from forkwise.launch.run_folder.dependencies import (
    merge_settings,
    samples_answers,
    score_settings,
    stage_settings,
)
from forkwise.launch.run_folder.folder import RunFolder, merge_name
from forkwise.launch.run_folder.history import is_corrected
from forkwise.storage.files import versioned_json
from forkwise.storage.manifest import digest
from forkwise.storage.ownership import NotOwned, Output
from forkwise.tasks.held_out import digest_of
from forkwise.tasks.registry import BUILT_IN

if TYPE_CHECKING:
    from forkwise.launch.inputs.gather import Inputs

Fingerprint = dict[str, Any]  # settings by their keys, and digests by the words for their data

SCORES = "initial"  # the name of the fingerprint of all evaluations, which no stage can have
PROBLEMS, ASSIGNED = "the training problems", "the problems that the teacher was given"
_VALIDATION = "the validation problems"
_SEVERAL = "several"  # stands for a value that changed while the work went on


def stage_fingerprint(config: Config, inputs: Inputs, name: str) -> Fingerprint:
    stage, found = config.stages[name], stage_settings(config, name)
    # Of a written trace, only what its file holds is trained on.
    is_written = isinstance(stage, SftStage) and stage.traces != "self"
    found[PROBLEMS] = (digest_of if is_written else full_digest)(inputs.train[name])
    if name in inputs.assigned:
        found[ASSIGNED] = inputs.assigned[name].digest
    if stage.keep_best:
        found[_VALIDATION] = _validation_digests(inputs, config.tasks_of(name))
    if samples_answers(stage) or name in inputs.assigned:
        found |= code_digests(task.name for task in config.tasks_of(name).values())
    if isinstance(stage, GrpoStage) and config.reward.function:
        found |= code_digests([config.reward.function])
    return found


def merge_fingerprint(config: Config, inputs: Inputs, stage: str) -> Fingerprint:
    found = merge_settings(config, stage)
    if config.merge.method == "gcwm-activations" and is_corrected(config, stage):
        found[_VALIDATION] = _validation_digests(inputs, config.tasks_of(stage))
    if config.step_of(stage) == AUTO:
        names = [*config.stages]
        tasks = [label for n in names[: names.index(stage) + 1] for label in config.tasks_of(n)]
        labels = dict.fromkeys([*config.retention, *tasks])
        found[_VALIDATION] = _validation_digests(inputs, labels)
        found["the tasks that judge them"] = [judge_of(config, label) for label in labels]
    return found


def score_fingerprint(config: Config, inputs: Inputs) -> Fingerprint:
    """Describe the settings of the run's evaluations, and under its label each set of tests."""
    labels = [*config.all_tasks(), *config.retention]
    tests = {label: full_digest(inputs.held_out[label].test) for label in labels}
    sets = {set_key(label): [tests[label], judge_of(config, label)] for label in labels}
    return score_settings(config) | sets


def set_key(label: str) -> str:
    return f"the tests of {label}"


def judge_of(config: Config, label: str) -> list[Any]:
    """Describe the task that judges a held-out set: its name, its options and any own code."""
    if kept := config.retention.get(label):
        return [kept.task, kept.options, code_digests([kept.task])]
    task = config.all_tasks()[label]
    return [task.name, task.options, code_digests([task.name])]


def full_digest(rows: Iterable[Problem | str]) -> str:
    """Hash passages, or problems with all that a checker or a reward can see, but their place."""
    running = hashlib.sha256()
    for row in rows:
        fields = row if isinstance(row, str) else vars(row) | {"source": bool(row.source)}
        running.update(json.dumps(fields, sort_keys=True, default=repr).encode())
    return running.hexdigest()[:16]


def read_fingerprint(folder: RunFolder, name: str) -> Fingerprint:
    """Return what a run has recorded of a stage or a merge. A run of release 0.1 has nothing."""
    output = _output(folder, name)
    return dict(json.loads(output.path.read_bytes())["values"]) if output.owns() else {}


def write_fingerprint(folder: RunFolder, name: str, values: Mapping[str, Any]) -> None:
    with suppress(NotOwned):  # an edited one counts as none
        _output(folder, name).write_text(versioned_json({"values": values}, indent=2) + "\n")


def note_stage(config: Config, inputs: Inputs, folder: RunFolder, name: str) -> None:
    """Record what a stage is about to train on, or to go on with."""
    now = stage_fingerprint(config, inputs, name)
    if name in folder.begun():
        before = read_fingerprint(folder, name)
        # Its teacher and its checker have made the traces, and its steps may have been raised.
        settled = {k: v for k, v in before.items() if k == ASSIGNED or k.startswith("teacher.")}
        current = {key: now[key] for key in (PROBLEMS, f"stages.{name}.steps")}
        now.pop(ASSIGNED, None)
        now = before | _combined(before, now) | settled | current
    write_fingerprint(folder, name, now)


def note_merge(config: Config, inputs: Inputs, folder: RunFolder, stage: str) -> None:
    write_fingerprint(folder, merge_name(stage), merge_fingerprint(config, inputs, stage))


def note_scores(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    before = read_fingerprint(folder, SCORES) if folder.scores() else {}
    write_fingerprint(folder, SCORES, before | _combined(before, score_fingerprint(config, inputs)))


def _combined(before: Fingerprint, now: Fingerprint) -> Fingerprint:
    return {
        key: value if before.get(key, value) == value else _SEVERAL for key, value in now.items()
    }


def _output(folder: RunFolder, name: str) -> Output:
    return Output(folder.records / "fingerprints" / f"{name}.json")


def _validation_digests(inputs: Inputs, labels: Iterable[str]) -> list[str]:
    return [full_digest(inputs.held_out[label].validation) for label in labels]


def code_digests(names: Iterable[str]) -> Fingerprint:
    """Hash the file of each of the user's own tasks or rewards, though not what that imports."""
    found = {}
    for name in names:
        if name not in BUILT_IN:
            where = name.rpartition(":")[0]
            file = Path(where if where.endswith(".py") else getattr(find_spec(where), "origin", ""))
            found[f"the code of {name}"] = digest(file) if file.is_file() else ""
    return found
