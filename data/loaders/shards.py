"""The files that a path, a folder or a glob stands for."""

import glob
import re
from pathlib import Path

from forkwise.errors import UserError

JSON, TABLE = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")
SUFFIXES = (*JSON, *TABLE, ".parquet", ".arrow", ".xlsx", ".xlsm")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

_NO_ROWS = re.compile(
    r"(?:dataset_(?:infos?|dict)|state|metadata|config|manifest|info|stats|schema)\.json"
    r"|cache-.*\.arrow"  # `Dataset.map` leaves these
    r"|~\$.*"  # Excel's lock on an open workbook
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def format_of(path: Path) -> str:
    """The suffix that tells a file's format, which is `.jsonl` for `a.jsonl.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def is_glob(source: str) -> bool:
    return any(mark in source for mark in "*?[")


def path_and_part(source: str) -> tuple[Path, str]:
    """Split `folder:split` or `book.xlsx:Sheet` in two. Any other source has an empty part."""
    name, _, part = source.rpartition(":")
    whole = Path(name)
    if name and not Path(source).exists() and (whole.is_dir() or is_workbook(whole)):
        return whole, part
    return Path(source), ""


def is_workbook(path: Path) -> bool:
    return format_of(path) in (".xlsx", ".xlsm")


def is_saved_dataset(path: Path) -> bool:
    """Whether `Dataset.save_to_disk` wrote this folder."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def find_files(source: str) -> list[Path]:
    """The files to read, in order. A `save_to_disk` folder counts as one file."""
    path, split = path_and_part(source)
    if path.is_file() or (is_saved_dataset(path) and not split):
        return [path]
    if path.is_dir():
        return _of_folder(path, split)
    matches = map(Path, glob.glob(source, recursive=True))  # noqa: PTH207
    return sorted(filter(_is_shard, matches), key=_natural_order)


def _of_folder(folder: Path, split: str) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        by_split = {path.name: [path] for path in folder.iterdir() if is_saved_dataset(path)}
    else:
        by_split = {}
        for path in sorted(filter(_is_shard, folder.rglob("*")), key=_natural_order):
            inside = path.relative_to(folder)
            is_hidden = any(part.startswith((".", "_")) for part in inside.parts)
            if format_of(path) != ".txt" and not is_hidden:
                by_split.setdefault(_split_of(inside), []).append(path)
    # Read together, the test rows would be trained on.
    if (split and split not in by_split) or (not split and len(by_split) > 1):
        named = [f"{folder}:{name}" for name in sorted(by_split) if name]
        problem = f"has no split named {split}" if split else "has several splits"
        raise UserError(f"{folder} {problem}: name {' or '.join([*named, 'a file or glob in it'])}")
    files = by_split[split] if split else next(iter(by_split.values()), [])
    if len(formats := sorted({format_of(path) for path in files})) > 1:
        raise UserError(
            f"{folder} holds {' and '.join(formats)} files, which may be copies of each other: "
            f"name a file, or a glob such as '{folder}/**/*{formats[-1]}*'"
        )
    return files


def _is_shard(path: Path) -> bool:
    return format_of(path) in SUFFIXES and not _NO_ROWS.fullmatch(path.name) and not path.is_dir()


def _split_of(path: Path) -> str:
    words = re.findall(r"[a-z]+", str(path).lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), "")


def _natural_order(path: Path) -> list[str]:
    """A sort key that puts shard 2 before shard 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)]
