import re
import time
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from forkwise.configs.schema import MAX_DEPTH, MAX_WIDTH
from forkwise.data.loaders.importers import TraceImportError, import_trace
from forkwise.data.loaders.problems import read_problems
from forkwise.data.markup import CANCELLED
from forkwise.data.text import MAX_CHARACTERS, MAX_THREADS, conclusion, parse
from forkwise.data.trace import Tag, depth, widths
from forkwise.data.vocabulary import Characters
from forkwise.rewards import is_correct

# A bar stands where the line breaks vary.
THREADWEAVER = (
    "<think>Two sums.|<Parallel>|<Outlines>|<Outline>|1: add A|</Outline>|<Outline>2: add B"
    "</Outline>|</Outlines>|<Thread>|1: 3+4=7|</Thread>|<Thread>|2: 5+1=6|</Thread>|"
    "<Conclusion>|7 and 6.|</Conclusion>|</Parallel>|</think>13"
)
MULTIVERSE = THREADWEAVER.replace("Outlines", "Goal").replace("Thread", "Path")
PARALLEL_R1 = (
    "<think>Two sums.|<Parallel>|<Path>|3+4=7|</Path>|<Path>|5+1=6|</Path>|</Parallel>|"
    "<Summary>|7 and 6.|</Summary>|</think>13"
)
NPR = (
    "<think>Two sums.|<guideline>|<plan>1: add A</plan>|<plan>2: add B</plan>|</guideline>|"
    "<step>|1: 3+4=7|</step>|<step>2: 5+1=6</step>|<takeaway>|7 and 6.|</takeaway>|</think>13"
)
OURS = (
    "<think>Two sums.<spawn><task>add A<task>add B</spawn>"
    "<thread>3+4=7</thread><thread>5+1=6</thread>7 and 6.\n</think>13"
)
EXAMPLES = [THREADWEAVER, MULTIVERSE, PARALLEL_R1, NPR]
THEIR_TAGS = sorted(set(re.findall(r"</?(?!think)\w+>", "".join(EXAMPLES))))


def block(*paths):
    return "<Parallel>" + "".join(f"<Path>{path}</Path>" for path in paths) + "</Parallel>"


def nest(levels):
    return "<Parallel><Path>" * levels + "</Path></Parallel>" * levels


def tree(response):
    return parse(import_trace(response), Characters())


@pytest.mark.parametrize("gap", ["", "\n", " \r\n\r\n"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (THREADWEAVER, OURS),
        (THREADWEAVER.replace("</Outline>", ""), OURS),
        (MULTIVERSE, OURS),
        (MULTIVERSE.replace(": ", ". "), OURS),
        (PARALLEL_R1, OURS.replace("add A", "").replace("add B", "")),
        (NPR, OURS),
    ],
    ids=["ThreadWeaver", "open outlines", "Multiverse", "dots", "Parallel-R1", "NPR"],
)
def test_each_format(theirs, ours, gap):
    assert import_trace(theirs.replace("|", gap)) == ours


def test_a_path_may_fork():
    inner = (
        "<Parallel><Goal><Outline>2.1: c</Outline><Outline>2.2: d</Outline></Goal>"
        "<Path>2.1: C</Path><Path>2.2: D</Path><Conclusion>CD</Conclusion></Parallel>"
    )
    assert import_trace(block("1: A", f"2: B {inner} done") + "end") == (
        "<spawn><task><task></spawn><thread>A</thread><thread>B<spawn><task>c<task>d</spawn>"
        "<thread>C</thread><thread>D</thread>CD\ndone</thread>end"
    )


def test_text_between_tags_is_kept():
    theirs = (
        "a<Parallel>b<Goal>c<Outline>d</Outline>e<Outline>f</Outline></Goal>"
        "g<Path>h</Path>i<Path>j</Path>k</Parallel>l"
    )
    assert import_trace(theirs) == (
        "a\nb\nc<spawn><task>d\ne<task>f</spawn><thread>g\nh</thread><thread>i\nj</thread>k\nl"
    )


@pytest.mark.parametrize(
    "paths", [("1. a", "1. b"), ("1:2 is a ratio", "2:3 too"), ("1.5 kg", "2.5 kg"), ("1: a", "b")]
)
def test_a_number_that_may_be_content_stays(paths):
    assert re.findall("<thread>(.*?)</thread>", import_trace(block(*paths))) == list(paths)


@pytest.mark.parametrize("literal", [*Tag, CANCELLED, r"<\spawn>", "AsRef<Path>", "<step>"])
def test_literal_tags_stay_text(literal):
    sequential = f"see {literal} here"
    assert conclusion(tree(sequential), Characters()) == sequential
    root = tree(
        re.sub(r"\||</?think>", "", THREADWEAVER).replace("7", literal).replace("add", literal)
    )
    assert widths(root) == [2]
    assert conclusion(root, Characters()).startswith(f"{literal} and 6.")


@pytest.mark.parametrize("plain", [True, False])
def test_our_own_form_is_untouched(plain):
    for text in (OURS, OURS.replace("add A", "explain <Parallel>")):
        assert import_trace(text, plain=plain) == text


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        ("<Parallel><Path>a", "with an unclosed <Path>"),
        ("<Parallel><Path>a<Path>b</Path></Parallel>", "with an unclosed <Path>"),
        ("<Parallel><Path>a</Path><Path>b</Parallel>", "with an unclosed <Path>"),
        ("<Parallel><Path>a</Path>", "with an unclosed <Parallel>"),
        (block("a") + "<Summary>b", "with an unclosed <Summary>"),
        ("<guideline><plan>a</plan><step>", "with an unclosed <guideline>"),
        ("<Path>a</Path>", "with a stray <Path>"),
        (block("a</Summary>"), "with a stray </Summary>"),
        (block(), "with a fork of no threads"),
        (NPR.replace("<plan>2: add B</plan>", ""), "with unequal numbers of outlines and threads"),
        (nest(MAX_DEPTH + 1), "with forks nested over 8 deep"),
        (nest(25_000), "with forks nested over 8 deep"),
        (block(*[""] * (MAX_WIDTH + 1)), "with a fork of over 256 threads"),
        (block("") * (MAX_THREADS + 1), "with over 1,024 threads"),
        (block("a" * MAX_CHARACTERS), "with over 1,000,000 characters"),
        ("<task>" * (MAX_CHARACTERS // 6), "with over 1,000,000 characters"),
    ],
    ids=count(),
)
def test_faults(response, fault):
    with pytest.raises(TraceImportError) as raised:
        import_trace(response)
    assert str(raised.value) == fault


def test_a_trace_at_the_limits_is_read():
    assert depth(tree(nest(MAX_DEPTH))) == MAX_DEPTH
    assert sum(widths(tree(block(*[""] * MAX_WIDTH) * (MAX_THREADS // MAX_WIDTH)))) == MAX_THREADS


@pytest.mark.parametrize("unit", ["1.", "1", " ", "<", "\\", "<Summary>", "<Summary>a</Summary>"])
def test_long_repeats_take_linear_time(unit):
    start = time.process_time()
    check(block(unit * (900_000 // len(unit))), parses=False)
    assert time.process_time() - start < 2


def check(response, parses=True):
    """Either a fault, or a trace that parses and has lost no word."""
    try:
        text = import_trace(response)
    except TraceImportError:
        return
    assert re.findall(r"w\d+", text) == re.findall(r"w\d+", response)
    if parses:
        parse(text, Characters())


def with_words(pieces):
    return "".join(f" w{index} " if piece == "|" else piece for index, piece in enumerate(pieces))


PIECES = st.sampled_from([*THEIR_TAGS, *Tag, CANCELLED, "|", "1: ", "2.", "<", "\\", "spawn>"])


@settings(max_examples=200)
@given(st.lists(PIECES, max_size=20))
def test_tag_soup(pieces):
    check(with_words(pieces))


@settings(max_examples=250)
@given(
    st.sampled_from(EXAMPLES),
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 2), PIECES | st.sampled_from(EXAMPLES))),
)
def test_mutated_traces(example, edits):
    pieces = re.split(r"(<.*?>)", example)
    for start, length, piece in edits[:3]:
        pieces[start : start + length] = [piece]
    check(with_words(re.split(r"(\|)", "".join(pieces))))


def test_real_parallel_r1_traces(real_problems):
    path = real_problems / "verl_parallel_sft_first100.parquet"
    problems, rows = read_problems(path), parquet.read_table(path).to_pylist()
    assert len(problems) == 100
    for problem, row in zip(problems, rows, strict=True):
        root = parse(problem.text, Characters())
        blocks = row["output"].split("<Parallel>")[1:]
        assert widths(root) == [each.count("</Path>") for each in blocks]
        theirs = re.sub("</?(Parallel|Path|Summary)>", " ", row["output"])
        assert re.sub("</?(spawn|task|thread)>", " ", problem.text).split() == theirs.split()
        assert row["prompt"][0]["content"].endswith(f"\nProblem: {problem.question}")
        assert is_correct(conclusion(root, Characters()), problem.answer), problem.source
