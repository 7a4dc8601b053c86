"""The same problems, however a file is saved."""

import csv
import io
import json
import time

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Columns
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.builtin.countdown.task import Countdown
from tests.data.loaders.test_problems import read, verl_row

ROWS = [('Say "3; 4", then\n5.', "025"), ("Half of 7, in €?", "3.5"), ("a\tb|c", "1,200")]
PROBLEMS = [Problem(*row) for row in ROWS]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]


def table(separator=",", header=("question", "answer"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "change",
    [
        lambda text, _: text,
        lambda text, _: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text, s: f"sep={s}\n{text}{s}\n\n",
        lambda text, s: f'Problem set, "March"; draft\nAuthor{s}Me\n{s}\n{text}',
        lambda text, s: text.replace(f"question{s}answer", f"Problem{s}Final Answer{s}"),
        lambda text, s: f"{text}\ufeffquestion{s}answer\n---{s}---\n",
    ],
    ids=["clean", "windows", "excel", "title", "names", "joined"],
)
def test_tables(tmp_path, separator, change):
    assert read(tmp_path, change(table(separator), separator), "a.csv") == PROBLEMS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps({"instruction": "Solve these.", "label": "v1", "data": RECORDS}, indent=2),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(dict(enumerate(RECORDS))),
        pd.DataFrame(RECORDS).to_json(),
        pd.DataFrame(RECORDS).to_json(orient="split"),
        json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    ],
    ids=["array", "wrapped", "in turn", "by id", "pandas", "split", "columns"],
)
def test_json_documents(tmp_path, text):
    assert read(tmp_path, text, "a.json") == PROBLEMS


CELLS = st.text('a1 ,;\t|"\n\\', min_size=1, max_size=8).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, quoted):
    text = table(separator, rows=rows, quoting=csv.QUOTE_ALL if quoted else csv.QUOTE_MINIMAL)
    assert read(tmp_path_factory.mktemp("csv"), text, "a.tsv") == [Problem(*row) for row in rows]


def test_spaces_after_commas_are_padding_only_where_the_header_has_them(tmp_path):
    assert read(tmp_path, 'answer, question\n1, "a, b"\n', "a.csv") == [Problem("a, b", "1")]
    assert read(tmp_path, "question,answer,text\nq,1, A 1\n", "a.csv")[0].text == " A 1"


def test_decimal_commas_beside_semicolons_are_read_and_pointed_out(tmp_path, caplog):
    def answers(*golds):
        text = table(";", rows=[("q", gold) for gold in golds])
        return [problem.answer for problem in read(tmp_path, text, "a.csv")]

    assert answers("1,200", "7") == ["1,200", "7"]
    assert "the comma of 1,200 marks thousands" in caplog.text
    assert answers("2,1", "0.5") == ["2,1", "0.5"]
    assert answers("3,5", "1.200", "3,142", "1.000,25") == ["3.5", "1200", "3.142", "1000.25"]
    assert "in the column answer, 3,5 is read as a decimal" in caplog.text


def test_nested_cells_as_pandas_writes_them(tmp_path):
    rows = [verl_row("It's 1?", ["2"], None)]
    expected = Problem("It's 1?", "2", history=(("system", "Be brief."),))
    assert read(tmp_path, pd.DataFrame(rows).to_csv(), "a.csv") == [expected]


def test_a_header_of_unusual_names_is_found_under_a_title(tmp_path):
    (path := tmp_path / "a.csv").write_text("Blatt 1\nFrage;Lösung\nWie viel, Anna?;3\n")
    with pytest.raises(
        UserError, match=r"line 3: no column for the question .found: frage, lösung"
    ):
        read_problems(path)
    assert read_problems(path, None, Columns("Frage", "Lösung")) == [
        Problem("Wie viel, Anna?", "3")
    ]
    path.write_text('Puzzles\nnums,target\n"[1, 2]",3\n')
    assert read_problems(path, Countdown().read)[0].question.startswith("Make 3 from 1, 2 ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer\n\n\nAdd 1, 2,3\n", "line 4: more cells than the header's 2"),
        ('question,answer\n"a\nb",1\n"open,2\nq,3\n', "line 4: a quoted cell does not end"),
        ("question,answer,Answer\nq,1,2\n", "line 2: two columns are named answer"),
        ("question,answer\nbroken\nline,2\n", "line 2: one cell, where the header has 2"),
        ("question,answer\nq,1\nanswer,question\n2,q\n", "line 3: a second header"),
        ("What is 1+1?,2\n", "no header"),
        ("question;answer\nq,1\n", "line 2: no column for the answer"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text, "a.csv")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "json", "jsonl"])
def test_ten_times_the_rows_take_about_ten_times_the_time(tmp_path, kind):
    def seconds(count):
        frame = pd.DataFrame({"question": f"What is {n}?", "answer": n} for n in range(count))
        text = frame.to_json(orient="records", lines=kind == "jsonl")
        start = time.process_time()
        assert len(read(tmp_path, frame.to_csv() if kind == "csv" else text, f"a.{kind}")) == count
        return time.process_time() - start

    assert min(seconds(20_000), seconds(20_000)) < 20 * seconds(2_000)
