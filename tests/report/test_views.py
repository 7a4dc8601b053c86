"""Lanes, the terminal's view and the table of tokens, each against the trace itself."""

import json

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from forkwise import Branch, race, spawn
from forkwise.configs.schema import Threads
from forkwise.data.response import stored_tree, thread_of
from forkwise.data.text import parse
from forkwise.data.trace import Trace, critical_path, total_tokens, widths
from forkwise.engine.scheduler import Scheduler
from forkwise.report.html.lanes import lanes
from forkwise.report.terminal.live import side_by_side
from forkwise.report.terminal.tokens import token_spans
from tests.plans import plans
from tests.support import ScriptedDecoder, script_of, vocabulary

WORDS = vocabulary()


@given(plans(st.text("bce", max_size=9), width=3), st.sampled_from([20, 500]))
def test_a_stored_tree_comes_back_and_its_lanes_mark_one_whole_critical_path(plan, limit):
    rules, decoder = Threads(max_depth=3, max_tokens=limit), ScriptedDecoder()
    decoder.follow([script_of(plan, WORDS)])
    (trace,) = Scheduler(decoder, WORDS, rules, mask_limits=False).run([WORDS.prompt("q")])
    tree = json.loads(json.dumps(stored_tree(trace.root, WORDS)))
    assert thread_of(tree, rules) == trace.root
    found = lanes(tree)
    assert len({lane.path for lane in found}) == 1 + sum(widths(trace.root))
    bars = [bar for lane in found for bar in lane.bars]
    assert sum(bar.length for bar in bars) == total_tokens(trace.root)
    ticks = [at for bar in bars if bar.critical for at in range(bar.start, bar.start + bar.length)]
    assert sorted(ticks) == list(range(critical_path(trace.root)))


def test_threads_stand_side_by_side_and_their_text_stays_text():
    text = race([Branch("a", "[red]left", "1"), Branch("b", "right", None, cancelled=True)]) + "so"
    tree = stored_tree(parse(text, WORDS), WORDS)
    tree[-1]["text"] += "\x1b[2J"
    with (console := Console(width=80, color_system=None)).capture() as captured:
        console.print(side_by_side(tree, 80))
    _, titles, said, _, last = captured.get().splitlines()
    assert titles.index("1 returned") < 40 < titles.index("2 cancelled")
    assert said.index("[red]left") < 40 < said.index("right")
    assert last == r"so\x1b[2J"


def test_the_table_of_tokens_shows_loss_and_sight():
    def seen(**rules):
        text = "go" + spawn([Branch("a", "x", "1"), Branch("b", "y", "2")]) + "end"
        spans = token_spans(Trace(WORDS.prompt("q"), parse(text, WORDS, Threads(**rules))), WORDS)
        assert [span["loss"] for span in spans] == [False, True] * 4
        assert [span["thread"] for span in spans] == [
            "prompt",
            "main",
            "1",
            "1",
            "2",
            "2",
            "main",
            "main",
        ]
        return ["".join("".join(spans[at]["tokens"]) for at in span["sees"]) for span in spans]

    block = "<s>q\ngo<spawn><task>a<task>b</spawn>"
    assert seen()[5] == f"{block}<thread>b</task>"
    assert seen()[7] == f"{block}<join><result>1<result>2</join>"
    assert seen(context="isolated")[5] == "<s>q\n<thread>b</task>"
