"""The files of a transformers folder, and whether they are intact. No tensor is read."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from forkwise.configs.hub_ids import split_revision
from forkwise.errors import UserError

MOMENTS = "moments"  # the folder in which a merged model remembers its stages' activations

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMES = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|(config|generation_config|forkwise|tokenizer|tokenizer_config)\.json"
    r"|(special_tokens_map|added_tokens|vocab|tekken)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece)\.model|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


def model_files(folder: Path) -> list[str]:
    """List the files in a folder whose names are those of a saved model or tokenizer."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return sorted(filter(_NAMES.fullmatch, (p.relative_to(folder).as_posix() for p in paths)))


def is_moment(name: str) -> bool:
    """Whether a file of a model's folder is for later merges alone, and no part of the model."""
    return name.startswith(f"{MOMENTS}/")


def weight_files(folder: Path) -> list[str]:
    return [name for name in model_files(folder) if name.endswith(".safetensors")]


def broken_file(folder: Path) -> Path | None:
    """Find the first file that is missing or truncated, as far as the folder itself can tell."""
    needed = ["config.json", "tokenizer_config.json", "forkwise.json"]
    names = [*needed, _INDEX if (folder / _INDEX).exists() else _WEIGHTS, *model_files(folder)]
    for name in names:
        path = folder / name
        try:
            if name == _INDEX:
                names += set(json.loads(path.read_bytes())["weight_map"].values())
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")  # it checks the header against the file's length
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            return path
    return None


def check_model_name(name: str, marks: tuple[str, ...] = ("config.json",)) -> None:
    """Catch a mistyped folder at once, without asking the Hub for it."""
    path = Path(name)
    if path.exists():
        if not any((path / mark).is_file() for mark in marks):
            hint = f" Did you mean '{path / 'model'}'?" if (path / "model").is_dir() else ""
            raise UserError(f"{name} is not a model folder: it has no config.json.{hint}")
        return
    repo, _ = split_revision(name)
    in_folder = "/" in repo and Path(repo).parent.is_dir()
    if repo.startswith((".", "/")) or repo.count("/") > 1 or in_folder:
        raise UserError(f"{name}: no such model folder")
