import json
import pickle
import tracemalloc
from datetime import date

import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from forkwise.configs.schema import Columns
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.data.stored import StoredProblems, write_problems
from forkwise.tasks.held_out import digest_of

ROW = {"question": "Why?", "answer": 4, "Max Words": 2.5, "meta": {"tags": ["a"], "ok": True}}
KEPT = {name.lower().replace(" ", "_"): cell for name, cell in ROW.items()}


def from_lines(folder, *rows, columns=None):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_problems(folder / "a.jsonl", columns=columns)


def test_types_are_kept_as_far_as_a_rank_and_change_no_digest(tmp_path):
    table = pa.Table.from_pylist([ROW | {"day": date(2024, 1, 2), "raw": b"ab"}])
    parquet.write_table(table, tmp_path / "a.parquet")
    problems = [*from_lines(tmp_path, ROW), *read_problems(tmp_path / "a.parquet")]
    with (tmp_path / "problems.arrow").open("wb") as file:
        write_problems(file, problems)
    on_rank = pickle.loads(pickle.dumps(StoredProblems(tmp_path / "problems.arrow")))
    for read in (problems, on_rank):
        expected = [KEPT, KEPT | {"day": "2024-01-02", "raw": "YWI="}]
        assert repr([problem.columns for problem in read]) == repr(expected)
        assert digest_of(read) == digest_of([Problem("Why?", "4")] * 2)


def test_a_table_gives_text(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,Max Words\nWhy?,4,2.5\n")
    book = Workbook()
    for cells in (["question", "answer", "Max Words"], ["Why?", 4, 2.5]):
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.csv", "a.xlsx"):
        (problem,) = read_problems(tmp_path / name)
        assert problem.columns == {"question": "Why?", "answer": "4", "max_words": "2.5"}


def test_named_columns_keep_their_own_names(tmp_path):
    row = {"q": "Why?", "answer": "old", "mine": "4", "work": "Two and two make four, so 4."}
    (problem,) = from_lines(tmp_path, row, columns=Columns("q", "mine", text="work"))
    assert problem.columns == {"q": "Why?", "answer": "old", "mine": "4"}


@pytest.mark.parametrize("column", ["response", "solution", "messages"])
def test_a_long_trace_is_held_once(tmp_path, column):
    text = "<think>" + "a long thought " * 2000 + "</think> It is 4.\n"
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": text}]
    row = ROW | {column: chat if column == "messages" else text}
    from_lines(tmp_path, row)
    tracemalloc.start()
    problems = from_lines(tmp_path, *[row] * 20)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(text) < held / len(problems) < 1.5 * len(text)
