import json

import pytest

from forkwise.configs.schema import Retention
from forkwise.data.loaders.passages import read_passages
from forkwise.errors import UserError
from forkwise.tasks.held_out import retention_set

PASSAGES = ["One,\nin two lines.", "Two.", "Three é.", "Four."]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(PASSAGES)),
        ("a.TXT", "\ufeff\r\n" + "\r\n \r\n\r\n".join(PASSAGES).replace(",\n", ",\r\n") + "\r\n"),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": text}) for text in ["", *PASSAGES])),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_passages(str(tmp_path / name)) == PASSAGES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one line\nand the next", "parted by empty lines"),
        ("a.txt", "é\n\nb".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: no text"),
        ("a.pdf", b"a\n\nb", r"\.txt"),
    ],
)
def test_a_text_that_cannot_be_read_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_passages(str(tmp_path / name))


def test_no_problem_is_both_validated_and_tested_on(tmp_path):
    rows = [json.dumps({"question": f"{n}?", "answer": n}) for n in (0, 0, 1, 2, 1, 3, 4, 5)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    found = retention_set(Retention(problems=str(tmp_path / "a.jsonl")), 9, 2, 0, "first")
    assert [[p.answer for p in part] for part in (found.test, found.validation)] == [
        ["1", "3", "5"],
        ["0", "2"],
    ]


def test_the_packaged_prose_has_two_halves():
    found = retention_set(Retention(text="prose"), 100, 100, 0)
    assert (len(found.test), len({*found.test, *found.validation})) == (12, 24)
