"""The one file of forkwise's own in a model folder. Reading it needs no torch."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from forkwise.configs.hub_ids import split_revision
from forkwise.configs.schema import InferenceConfig, Latency, TaskConfig, Threads
from forkwise.configs.validate import check_values
from forkwise.errors import UserError
from forkwise.storage.files import read_versioned, versioned_json

METADATA_FILE = "forkwise.json"
_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class ModelMetadata:
    """A model's inference settings, and the options of each task it was trained on, latest last."""

    inference: InferenceConfig = field(default_factory=InferenceConfig)
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    base_dtype: str = "float32"  # that of the model which training began with, and of an export

    def trained_on(self, tasks: Iterable[TaskConfig]) -> "ModelMetadata":
        latest = {task.stored_name(): task.options for task in tasks}
        earlier = {name: options for name, options in self.tasks.items() if name not in latest}
        return replace(self, tasks=earlier | latest)

    def stored_in(self, dtype: str) -> "ModelMetadata":
        """Note a base's dtype. One in float32 may be forkwise's, which remembers its own base's."""
        name = dtype.removeprefix("torch.")
        return replace(self, base_dtype=name) if name in _DTYPES[1:] else self


def read_metadata(name: str | Path) -> ModelMetadata:
    """Read the metadata of a folder or Hub id. A model that has none gets the defaults."""
    path = Path(name, METADATA_FILE) if Path(name).is_dir() else _download(str(name))
    if path is None or not path.exists():
        return ModelMetadata()
    with read_versioned(path, lambda e: UserError(f"{path}: damaged settings ({e!r})")) as stored:
        threads, latency = Threads(**stored["threads"]), Latency(**stored.get("latency", {}))
        inference = InferenceConfig(threads, latency, template=dict(stored.get("template", {})))
        check_values(inference)
        tasks = {task: dict(given) for task, given in stored["tasks"].items()}
        if (base_dtype := stored.get("base_dtype", "float32")) not in _DTYPES:
            raise ValueError(f"base_dtype is {base_dtype}")
        return ModelMetadata(inference, tasks, base_dtype)


def write_metadata(folder: Path, metadata: ModelMetadata) -> None:
    stored: dict[str, Any] = {
        "threads": asdict(metadata.inference.threads),
        "latency": asdict(metadata.inference.latency),
        "template": metadata.inference.template,
        "tasks": metadata.tasks,
    }
    if metadata.base_dtype != "float32":
        stored["base_dtype"] = metadata.base_dtype
    (folder / METADATA_FILE).write_text(versioned_json(stored, indent=2) + "\n", encoding="utf-8")


def _download(name: str) -> Path | None:
    from transformers.utils.hub import cached_file

    repo, revision = split_revision(name)
    try:
        path = cached_file(repo, METADATA_FILE, revision=revision)
    except OSError:
        return None
    return Path(path) if path else None
