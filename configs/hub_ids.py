"""The names of models and datasets on the Hugging Face Hub, which may end in `@revision`."""

import re
from dataclasses import dataclass
from pathlib import Path

_REVISION = r"\w[\w./+-]*"  # a branch, a tag, a commit, or a reference such as refs/pr/1
_MODEL = re.compile(rf"(\w[\w.-]*(?:/[\w.-]+)?)@({_REVISION})")
_DATASET = re.compile(
    rf"(\w[\w.-]*/[\w.-]+)(?:@({_REVISION}))?(?::([\w.-]+))??(?::([\w.]+(?:\[[-\d%:]*\])?))?"
)


@dataclass(frozen=True)
class DatasetId:
    repo: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None


def split_revision(name: str | Path) -> tuple[str, str]:
    """Split a model's name into its Hub id and revision. A folder keeps any `@` in its name."""
    found = None if Path(name).exists() else _MODEL.fullmatch(str(name))
    return (found[1], found[2]) if found else (str(name), "main")


def parse_dataset_id(source: str) -> DatasetId | None:
    """Read `owner/name[@revision][:config][:split]`. The path of a file may have that form too."""
    found = _DATASET.fullmatch(source)
    return DatasetId(*found.groups()) if found else None
