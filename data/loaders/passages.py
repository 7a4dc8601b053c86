"""Plain text that a model's perplexity is measured on."""

import re
from pathlib import Path

from forkwise.data.loaders.rows import names_rows, read_rows, read_text
from forkwise.data.loaders.shards import SUFFIXES, format_of
from forkwise.errors import UserError

# Model-written paragraphs on everyday subjects, so that a recipe needs no file.
PACKAGED = {"prose": Path(__file__).with_name("prose.txt")}


def read_passages(name: str) -> list[str]:
    """The paragraphs of a text file, or the `text` column of a file of rows."""
    path = PACKAGED.get(name, Path(name))
    if format_of(path) in (".txt", ".md") and path.is_file():
        found = re.split(r"\n\s*\n", read_text(path))
    elif format_of(path) not in SUFFIXES and (path.is_file() or not names_rows(name)):
        raise UserError(f"{path}: a text is `prose`, a .txt or .md file, or a file of rows")
    else:
        found = []
        for source, row in read_rows(name, ["text"]):
            if isinstance(row, UserError):
                raise UserError(f"{source}: {row}")
            if not isinstance(row.get("text"), str):
                raise UserError(f"{source}: no text in a column named text")
            found.append(row["text"])
    passages = [passage.strip() for passage in found if passage.strip()]
    if len(set(passages)) < 2:
        raise UserError(f"{path}: two or more passages are needed: rows, or parted by empty lines")
    return passages
