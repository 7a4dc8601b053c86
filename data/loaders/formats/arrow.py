"""The rows of Parquet and Arrow files, `save_to_disk` folders and Hub datasets."""

from collections.abc import Iterator
from pathlib import Path
from textwrap import shorten
from typing import IO, Any

from forkwise.configs.hub_ids import DatasetId
from forkwise.errors import UserError

_Rows = list[dict[str, Any]]
_BATCH_ROWS = 1024  # decoded at once, so that a table is not held beside its rows


def parquet_rows(content: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, Table, parquet

    try:
        with parquet.ParquetFile(content, page_checksum_verification=True) as file:
            for batch in file.iter_batches(_BATCH_ROWS):
                yield from _as_rows(Table.from_batches([batch]))
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{name}: not a readable Parquet file ({reason})") from None


def saved_rows(path: Path) -> _Rows:
    """The rows of a folder that `Dataset.save_to_disk` wrote, or of one of its Arrow files."""
    from datasets import Dataset

    try:
        saved = (Dataset.load_from_disk if path.is_dir() else Dataset.from_file)(str(path))
        return _as_rows(saved.with_format("arrow")[:])
    except Exception as error:  # it fails in many ways, with no common base class
        raise UserError(f"{path}: not a readable dataset ({shorten(str(error), 300)})") from error


def hub_rows(source: str, dataset: DatasetId) -> Iterator[dict[str, Any]]:
    loaded = _load_from_hub(source, dataset).with_format("arrow")
    for start in range(0, len(loaded), _BATCH_ROWS):
        yield from _as_rows(loaded[start : start + _BATCH_ROWS])


def hub_files(source: str, dataset: DatasetId) -> list[Path]:
    """The Arrow files in which `datasets` keeps a Hub dataset."""
    return [Path(file["filename"]) for file in _load_from_hub(source, dataset).cache_files]


def _load_from_hub(source: str, dataset: DatasetId) -> Any:
    import datasets

    try:
        loaded = datasets.load_dataset(
            dataset.repo, dataset.config, split=dataset.split, revision=dataset.revision
        )
    except Exception as error:
        raise UserError(
            f"{source} is no file, and the Hub does not give it as a dataset "
            f"(owner/name:split, or owner/name@revision:config:split): {shorten(str(error), 300)}"
        ) from error
    if dataset.split is None:
        if len(loaded) > 1:
            choices = " or ".join(f"{source}:{each}" for each in loaded)
            raise UserError(f"{source} has several splits: name {choices}")
        (loaded,) = loaded.values()
    return loaded


def _as_rows(table: Any) -> _Rows:
    """Convert a table to rows. Each float32 widens through text, so that 2.7 stays 2.7."""
    for index, column in enumerate(table.columns):
        if column.type == "float":
            wide = column.cast("string").cast("double")
            table = table.set_column(index, table.column_names[index], wide)
    return list(table.to_pylist())
