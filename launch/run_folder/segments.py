"""The segments of a stage: what it had trained each time that its `steps` were raised."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from forkwise.configs.schema import Config
from forkwise.launch.run_folder.fingerprints import read_fingerprint
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, reading
from forkwise.rl.checkpoint import read_progress
from forkwise.storage.files import versioned_json

_KEY = "raised"  # in summary.json


@dataclass(frozen=True)
class Segment:
    steps: int  # the stage's setting at the time
    done: int  # the step that it had reached
    data: str = ""  # the digest of its problems
    problems: int | None = None  # how many it had, if more steps generate more
    restart: str | None = None  # the model that it went on from, if it had no checkpoint


def read_segments(folder: RunFolder) -> dict[str, list[Segment]]:
    """Return the earlier segments of each stage whose `steps` were raised, the first one first."""
    with reading(folder.summary, PUT_BACK):
        stored = _summary(folder).get(_KEY, {})
        return {name: [Segment(**fields) for fields in rows] for name, rows in dict(stored).items()}


def write_summary(
    folder: RunFolder, segments: Mapping[str, Sequence[Segment]], **sections: Any
) -> None:
    """Replace the summary's segments and other `sections` at once, so that no kill parts them."""
    summary = _summary(folder) | sections
    summary[_KEY] = {name: [*map(asdict, rows)] for name, rows in segments.items()}
    if not segments:
        del summary[_KEY]
    folder.output(folder.summary).amend(versioned_json(summary, indent=2) + "\n")


def known_steps(folder: RunFolder, stage: str) -> int:
    """Return the `steps` that a begun stage has trained with. The user may edit config.yaml."""
    recorded = read_fingerprint(folder, stage).get(f"stages.{stage}.steps")
    return int(recorded or folder.stored_config().stages[stage].steps)


def fewest_steps(folder: RunFolder, stage: str) -> int:
    """Return the least `steps` that a begun stage may get. An unfinished raise can be undone."""
    known, segments = known_steps(folder, stage), read_segments(folder).get(stage)
    if not segments or stage in folder.finished():
        return known
    done = len(read_progress(folder.checkpoints(stage)).metrics)
    # A last step is validated, so a stage stops at once only where it has ended before.
    return done if done == segments[-1].steps else min(done + 1, known)


def raised_stage(config: Config, folder: RunFolder) -> str | None:
    """Name the latest stage that has begun, if `config` raises its steps or corrects a raise."""
    trained = [name for name, stage in folder.begun().items() if stage["kind"] != "merge"]
    if not trained or (name := trained[-1]) not in config.stages:
        return None
    steps = config.stages[name].steps
    return name if known_steps(folder, name) != steps >= fewest_steps(folder, name) else None


def restart_model(folder: RunFolder, stage: str) -> Path | None:
    """Locate the model that a stage last went on from with a fresh optimizer, if it ever did."""
    restarts = [each.restart for each in read_segments(folder).get(stage, ()) if each.restart]
    return folder.root / restarts[-1] if restarts else None


def _summary(folder: RunFolder) -> dict[str, Any]:
    return dict(json.loads(folder.summary.read_bytes())) if folder.summary.exists() else {}
