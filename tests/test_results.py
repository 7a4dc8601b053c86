"""The docs show what results/ holds, pin nothing to a commit, and link only to what exists."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "examples" / "reproduce"

with patch.object(sys, "path", [str(SCRIPTS), *sys.path]):
    import tables

PAGES = tables.markdown_files()
RESULTS = sorted(tables.RESULTS.glob("*.json"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

FENCED = re.compile(r"^ *(`{3,}).*?^ *\1 *$", re.MULTILINE | re.DOTALL)
# A hash of digits alone looks like any number, so it is known only by the word before it.
HASH = re.compile(
    r"(?<![\w.-])(?=\d*[a-f])(?=[a-f]*\d)(?:[0-9a-f]{7,12}|[0-9a-f]{40})(?![\w-])"
    r"|\b(?:[Cc]ommit|[Rr]elease)s? `?\d{7,}"
)
BLOCK = "before\n<!-- results: continual -->\nstale\n<!-- end -->\nafter\n"
STORED = {
    "command": "python examples/reproduce/continual.py --seeds 3 4",
    "seeds": [3, 4],
    "hardware": {"device": "Abacus", "threads": 1},
    "figures": {"ways": {"No merge": {"accuracy": 0.5, "by_seed": [0.25, 0.75], "closed": 0}}},
    "goals": {"It adds up.": "missed"},
}


def read(page):
    return page.read_text(encoding="utf-8")


def script_of(file):
    """`make gpu-check` writes a file for each card."""
    return "gpu_check" if file.stem.startswith("gpu-") else file.stem


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE)
    titles = (re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
    return {slug + f"-{n}" * (n > 0) for slug, count in counts.items() for n in range(count)}


def broken_links(page):
    prose = re.sub(r"(`+).+?\1", "", FENCED.sub("", read(page)))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"(?m)^\[.+?\]: (\S+)", prose)
    broken = []
    for link in (link for link in links if not re.match(r"[a-z]+:", link)):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            broken.append(link)
    return broken


@each_page
def test_a_page_shows_what_the_results_files_hold(page):
    assert read(page) == tables.with_tables(read(page)), "run `make tables`"


@each_page
def test_a_page_holds_no_commit_hash(page):
    assert HASH.findall(read(page)) == []


@each_page
def test_a_page_has_no_broken_link(page):
    assert broken_links(page) == []


def test_every_results_file_and_every_script_with_a_layout_has_a_block():
    names = {name for page in PAGES for name in tables.OPENING.findall(read(page))}
    shown = {tables.BLOCKS[name].script for name in names}
    assert shown == {block.script for block in tables.BLOCKS.values()}
    measured = {script_of(file) for file in RESULTS} - {"gpu_check"}  # read as they are
    assert measured <= shown <= {file.stem for file in SCRIPTS.glob("*.py")}


def test_every_results_file_says_how_it_was_measured():
    for file in RESULTS:
        stored = json.loads(read(file))
        assert stored["command"].startswith(f"python examples/reproduce/{script_of(file)}.py"), file
        assert stored["seeds"], file
        assert stored["hardware"]["device"], file
        assert stored["hardware"]["threads"], file
        assert stored["versions"]["torch"], file
        assert not re.search(r"""["' =]~?/\w""", read(file)), f"{file} holds an absolute path"


def test_a_block_gets_its_figures_its_goals_and_its_caption(tmp_path):
    (tmp_path / "continual.json").write_text(json.dumps(STORED))
    assert tables.with_tables(BLOCK, tmp_path) == BLOCK.replace(
        "stale",
        "|  | Mean accuracy | By seed | Share of the gap closed |\n|---|---|---|---|\n"
        "| No merge | 50.0% | 25.0%, 75.0% | 0% |\n\n"
        "| Goal | Outcome |\n|---|---|\n| It adds up. | **missed** |\n\n"
        "Measured by `python examples/reproduce/continual.py --seeds 3 4` with seeds 3 and 4, "
        "on Abacus with 1 CPU thread.",
    )


def test_a_block_with_no_results_file_says_so_and_gives_the_command(tmp_path):
    line = tables.with_tables(BLOCK, tmp_path).splitlines()[2]
    assert "has not been measured" in line
    assert "`python examples/reproduce/continual.py`" in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BLOCK.replace("continual", "contiual"), "is not a block"),
        (BLOCK.replace("<!-- end -->", "") + BLOCK, "has no line"),
    ],
)
def test_a_bad_marker_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tables.with_tables(text, tmp_path)


def test_the_checks_of_hashes_and_links_can_fail(tmp_path):
    assert HASH.findall("Commit `1234567` and `12ab34c`, not 1000000 or effaced.") == [
        "Commit `1234567",
        "12ab34c",
    ]
    (page := tmp_path / "page.md").write_text(
        "## The `sum`, again\n[a](#the-sum-again) [b](page.md#gone) [c](gone.md) `[d](code)`\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.md"]


def test_the_manual_shows_the_trainers_example_whole():
    example = (ROOT / "examples/trainers.py").read_text()
    assert f"```python\n{example}```" in (ROOT / "docs/trainers.md").read_text()
    assert example.count("\n") < 30
