"""Rows as people keep them: compressed, in shards, saved by `datasets`, or in a workbook."""

import bz2
import datetime
import gzip
import json
import lzma

import openpyxl
import pandas as pd
import pyarrow
import pytest
from datasets import Dataset, DatasetDict

from forkwise.data.loaders import rows as row_sources
from forkwise.data.loaders.passages import read_passages
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from tests.data.loaders.test_formats import PROBLEMS, RECORDS, ROWS, table

LINES = "\n".join(map(json.dumps, RECORDS))
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize(
    ("kind", "text"), [("jsonl", LINES), ("csv", table())], ids=["json", "csv"]
)
def test_compressed_files(tmp_path, suffix, kind, text):
    packed = COMPRESS[suffix](text.encode())
    (path := tmp_path / f"a.{kind}.{suffix}").write_bytes(packed)
    assert read_problems(path) == PROBLEMS
    for damaged in (packed[:-12], text.encode()):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"not a readable .{suffix} file"):
            read_problems(path)


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    for number, record in zip((1, 2, 10), RECORDS, strict=True):
        pd.DataFrame([record]).to_parquet(folder / f"train-{number}.parquet")
    for name in ("README.md", "LICENSE.txt", "dataset_infos.json", "data/._train-1.parquet"):
        (folder.parent / name).write_text("no rows")
    return folder


@pytest.mark.parametrize(
    "source", ["set", "set/data/", "set:train", "set/data/train-*", "**/*.parquet"]
)
def test_a_folder_or_glob_of_shards_is_read_in_order(shards, tmp_path, source):
    problems = read_problems(f"{tmp_path}/{source}")
    assert problems == PROBLEMS
    assert problems[2].source == f"{shards}/train-10.parquet, row 1"
    assert row_sources.names_rows(f"{tmp_path}/{source}")


def test_a_folder_s_splits_are_never_read_together(shards):
    pd.DataFrame(RECORDS[:1]).to_parquet(shards / "test-1.parquet")
    with pytest.raises(UserError, match=r"several splits: name .*data:test or .*data:train"):
        read_problems(shards)
    assert read_problems(f"{shards}:test") == PROBLEMS[:1]
    with pytest.raises(UserError, match="no split named dev"):
        read_problems(f"{shards}:dev")


def test_a_folder_that_is_not_one_set_of_shards_is_explained(shards, tmp_path):
    with pytest.raises(UserError, match="no such file"):
        read_problems(f"{shards}/*.csv")
    (shards / "train-3.parquet").write_text("cut short")
    with pytest.raises(UserError, match=r"train-3\.parquet: not a readable"):
        read_problems(shards)
    (shards / "train.jsonl").write_text(LINES)
    with pytest.raises(UserError, match=r"holds \.jsonl and \.parquet files"):
        read_problems(shards)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="no file of rows in it"):
        read_problems(tmp_path / "empty")


def test_rows_of_several_shards_are_named_with_their_files(tmp_path, caplog):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"question": "q"}\n' + LINES)
    assert read_problems(tmp_path) == PROBLEMS * 2
    assert f"a.jsonl, line 1, {tmp_path}/b.jsonl, line 1: left out" in caplog.text


@pytest.mark.parametrize(
    "name", ["math", "mine.py:Task", "tasks/mine.py:Task", "a.b:Task", "no/a.jsonl.gz"]
)
def test_a_task_or_a_missing_file_names_no_rows(name):
    assert not row_sources.names_rows(name)


def test_folders_that_datasets_saved(tmp_path):
    whole = Dataset.from_list(RECORDS)
    whole.save_to_disk(tmp_path / "one", num_shards=2)
    DatasetDict(only=whole).save_to_disk(tmp_path / "only")
    DatasetDict(train=whole, test=whole.select([2])).save_to_disk(tmp_path / "two")
    for source in ("one", "one/*.arrow", "only", "two:train", "two/train"):
        assert read_problems(f"{tmp_path}/{source}") == PROBLEMS
    assert read_problems(f"{tmp_path}/two:test") == PROBLEMS[2:]
    with pytest.raises(UserError, match=r"several splits: name .*two:test or .*two:train"):
        read_problems(tmp_path / "two")
    next((tmp_path / "one").glob("*.arrow")).unlink()
    with pytest.raises(UserError, match="one: not a readable dataset"):
        read_problems(tmp_path / "one")


@pytest.mark.parametrize("options", [{}, {"on_mixed_types": "use_json"}], ids=["struct", "json"])
def test_saved_messages_whose_fields_differ(tmp_path, options):
    reply = {"role": "assistant", "content": "b c", "thinking": "a"}
    row = {"messages": [{"role": "user", "content": "q"}, reply]}
    Dataset.from_list([row], **options).save_to_disk(tmp_path)
    assert read_problems(tmp_path) == [Problem("q", "", text="<think>\na\n</think>\nb c")]


def test_passages_come_from_the_same_places(tmp_path):
    Dataset.from_dict({"text": ["One.", "Two."]}).save_to_disk(tmp_path / "saved")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"One.\n\nTwo."))
    for name in ("saved", "a.txt.gz"):
        assert read_passages(str(tmp_path / name)) == ["One.", "Two."]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_with_a_title_and_other_sheets(tmp_path):
    rows = [["Problem set"], [], [None, "Question", "Answer"], *([None, *row] for row in ROWS)]
    book, path = workbook(Notes=[["Author", "Me"]], Problems=rows), tmp_path / "a.xlsx"
    book.save(path)
    problems = read_problems(path)
    assert (problems, problems[0].source) == (PROBLEMS, f"{path}, row 4")
    workbook(Train=rows, Test=rows[:4]).save(path)
    with pytest.raises(UserError, match=r"several sheets of rows: name .*a\.xlsx:Train' or"):
        read_problems(path)
    assert read_problems(f"{path}:Test") == PROBLEMS[:1]
    with pytest.raises(UserError, match="no sheet named Dev"):
        read_problems(f"{path}:Dev")
    path.write_text(LINES)
    with pytest.raises(UserError, match="not a readable workbook"):
        read_problems(path)


def test_a_row_of_totals_is_no_problem(tmp_path, caplog):
    workbook(P=[["question", "answer"], *ROWS, ["Total", 1228.5]]).save(tmp_path / "a.xlsx")
    assert read_problems(tmp_path / "a.xlsx") == PROBLEMS
    assert "row 5: passed over" in caplog.text


def test_a_workbook_s_cells_are_read_as_they_are_shown(tmp_path, caplog):
    golds = [27.0, 0.1 + 0.2, 1e-7, 0.25, 0, True, datetime.date(2024, 1, 2), "#DIV/0!", "=1+1"]
    book = workbook(P=[["context", "question", "answer"], *(["Tom.", "q", g] for g in golds)])
    book["P"]["C5"].number_format = "0%"
    book["P"].merge_cells("A2:A10")
    book.save(tmp_path / "a.xlsx")
    answers = ["27", "0.3", "0.0000001", "25%", "0", "True"]
    assert read_problems(tmp_path / "a.xlsx") == [Problem("Tom.\n\nq", each) for each in answers]
    assert "row 8: left out: the column answer holds a date" in caplog.text
    assert "3 of 9 rows are left out" in caplog.text
