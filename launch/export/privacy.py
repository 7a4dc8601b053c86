"""Removing paths and other details of the user's machine from an exported model's files."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkwise.models.metadata import METADATA_FILE, read_metadata, write_metadata
from forkwise.tasks.registry import choices_of

# transformers carries unknown keys of a base model's files over into those that it saves.
_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")
_PATH_KEY = re.compile(r".*_(path|file|dir|url)")
_PATH = re.compile(r"(~|\.{0,2})/[^/\s]+/.+|[A-Za-z]:\\.+|\w+://.+")

_log = logging.getLogger(__name__)


def remove_private_values(model: Path) -> None:
    """Rewrite the folder's JSON files without paths, addresses and tasks' text options."""
    for name in _CONFIGS:
        if (path := model / name).exists():
            stored = json.loads(path.read_bytes())
            if (public := _without_paths(stored)) != stored:
                path.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")
    metadata = read_metadata(model)
    tasks = {
        task: {k: v for k, v in options.items() if not _has_text(v) or v in choices_of(task, k)}
        for task, options in metadata.tasks.items()
    }
    for task, options in metadata.tasks.items():
        if dropped := sorted(options.keys() - tasks[task].keys()):
            _log.warning(
                "The export's %s leaves out the options %s of %s, since text may be a path or a "
                "key. Give them to `eval` as task.options.",
                *(METADATA_FILE, ", ".join(dropped), task),
            )
    if tasks != metadata.tasks:
        write_metadata(model, replace(metadata, tasks=tasks))


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(item) for key, item in value.items() if not _is_path(key, item)}


def _is_path(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_path("", item) for item in value)
    return isinstance(value, str) and bool(_PATH_KEY.fullmatch(key) or _PATH.fullmatch(value))


def _has_text(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_text, value))
    return isinstance(value, str | dict)  # a mapping's keys are text
