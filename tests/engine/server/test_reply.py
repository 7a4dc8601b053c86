"""Thinking and stop strings, for scripted traces under the chat templates of published models."""

import threading
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise import Branch, Reasoner, race, spawn
from forkwise.bench.replay import Script
from forkwise.configs.schema import Threads
from forkwise.data.text import parse
from forkwise.data.trace import total_tokens
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.episode import Sampling
from forkwise.engine.scheduler import Scheduler
from forkwise.engine.server.reply import ReplyReader
from forkwise.models.init import add_tag_tokens
from tests.engine.server.test_serve import ask, serving, until
from tests.support import ScriptedDecoder, plain_model
from tests.templates import tokenizer_for

FORK = spawn([Branch("a\n\nb", "Question: x</think>\n\ny", "1\n\n"), Branch("c", "é€", "2")])
RACE = race([Branch("", "\n\n", None), Branch("", "Question:", "3")])
THOUGHT = f"Question: hm.\n\n{FORK}\n\nSo {RACE} 3."
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
USUAL = ["Question:", "\n\n"]

# A template, what the model writes and the stop strings; then the thinking and the content.
CASES = [
    ("qwen3", f"<think>\n{THOUGHT}\n</think>\n\nIt is 3.\n", [], THOUGHT, "It is 3.\n"),
    ("qwen3", f"<think>\n{THOUGHT}\n</think>\n\nIt is 3.\n\nMore", USUAL, THOUGHT, "It is 3."),
    ("qwen3", "<think>\n\n</think>\n\n3", USUAL, "", "3"),
    ("qwen3", "<think>\nNever ends </thi", USUAL, "Never ends </thi", ""),
    ("qwen3", f"<think>a</think>{FORK}\n\n3 Question: b", USUAL, "a", f"{FORK}\n\n3 "),
    ("r1", f"{THOUGHT}\n</think>\n\n3</think>", USUAL, THOUGHT, "3</think>"),
    ("r1", "<think>\nOpened twice\n</think>3", [], "Opened twice", "3"),
    ("r1", THOUGHT, USUAL, THOUGHT, ""),
    ("gpt-oss", f"{ANALYSIS}{THOUGHT}<|end|><|start|>assistant{FINAL}3", USUAL, THOUGHT, "3"),
    ("gpt-oss", f"{FINAL}3", [], "", "3"),
    ("llama", " [THINK]a\n\nb[/THINK] 3", USUAL, "a\n\nb", "3"),
    ("llama", " Write <think> and </think>.\n", [], "", " Write <think> and </think>.\n"),
    ("llama", "<thin", [], "", "<thin"),
    ("llama", f"Plan{FORK}\n\nSo 3.\n\nQuestion:", USUAL, "", f"Plan{FORK}\n\nSo 3."),
    ("llama", f"{FORK}\nQuestion: b", ["\nQuestion:"], "", FORK),
    ("llama", f"Quest{RACE}ion: Quest", USUAL, "", f"Quest{RACE}ion: Quest"),
    ("llama", f"a Question: {FORK} b", USUAL, "", "a "),
    ("llama", "The answer is 5 é€ b", ["€"], "", "The answer is 5 é"),
    ("llama", "The answer is 5", ["swer i", "The answer is"], "", "The an"),
]


@cache
def words(family):
    add_tag_tokens(tokenizer := tokenizer_for(family))
    return ModelVocabulary(tokenizer)


def readings(family, text, stops):
    """Read the reply after every step of its decoding, and once it has ended."""
    vocabulary = words(family)
    decoder = ScriptedDecoder().follow([Script.of(parse(text, vocabulary))])
    scheduler = Scheduler(decoder, vocabulary, Threads(), mask_limits=False)
    episode = scheduler.prepare(vocabulary.prompt("q"), Sampling(0))
    reader = ReplyReader(vocabulary, episode.prompt, stops)
    return [
        reader.read(scheduler.so_far(episode.root), finished=bool(episode.status))
        for _ in scheduler.steps([episode])
    ]


def assert_nothing_is_taken_back(replies):
    for earlier, later in pairwise(replies):
        assert later.reasoning.startswith(earlier.reasoning)
        assert later.content.startswith(earlier.content)
        assert later == earlier or not earlier.stop


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_a_trace_is_split_alike_whenever_it_is_read(case):
    replies = readings(*case[:3])
    assert (replies[-1].reasoning, replies[-1].content) == case[3:]
    assert_nothing_is_taken_back(replies)


PIECES = ["a", "b", " ", "\n", "€", "<", "<think>", "</think>", "</", FORK]


@settings(max_examples=150)
@given(
    st.sampled_from(["qwen3", "r1"]),
    st.lists(st.sampled_from(PIECES), max_size=9).map("".join),
    st.lists(st.text("ab \n€<", min_size=1, max_size=3), max_size=3),
)
def test_no_text_is_taken_back_from_a_stream(family, text, stops):
    assert_nothing_is_taken_back(readings(family, text, stops))


@settings(max_examples=100)
@given(st.text("ab€", max_size=12), st.lists(st.text("ab€", min_size=1, max_size=3), max_size=3))
def test_plain_text_stops_as_it_would_if_checked_after_each_character(text, stops):
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
    reply = readings("llama", text, stops)[-1]
    assert reply.content == (text if end is None else text[: end - max(lengths)])
    kept = reply.stop and total_tokens(reply.stop.root)
    assert kept == (end and len(words("llama").encode(text[:end])))


def test_a_character_is_whole_where_a_thread_takes_two_requests_for_it():
    """A thread's share of the budget ends its request, here in the middle of a character."""
    text = spawn([Branch("", "€" * 20, ""), Branch("", "", "")])
    for budget in (100, 102, 104):
        vocabulary = words("llama")
        decoder = ScriptedDecoder().follow([Script.of(parse(text, vocabulary))])
        scheduler = Scheduler(
            decoder, vocabulary, Threads(max_total_tokens=budget), mask_limits=False
        )
        episode = scheduler.prepare((1,), Sampling(0))
        reader = ReplyReader(vocabulary, (1,), ())
        for _ in scheduler.steps([episode]):
            assert text.startswith(
                reader.read(scheduler.so_far(episode.root), finished=False).content
            )


class Paced(ScriptedDecoder):
    """Each step takes one permit, so that a test decides how far an answer comes."""

    def advance(self):
        return super().advance() if self.permits.acquire(timeout=0.01) else []


@contextmanager
def scripted_thinker(folder, family):
    """Yield a client, a function that sets what the model next thinks and says, and the decoder."""
    vocabulary = words(family)
    vocabulary.tokenizer.save_pretrained(folder)
    ends = {"eos_token_id": vocabulary.end}
    plain_model("llama", vocab_size=len(vocabulary.tokenizer), **ends).save_pretrained(folder)
    decoder = Paced().follow([])

    def script(thought, reply, steps=10**6):
        text = "<think>\n" * (family == "qwen3") + f"{thought}\n</think>\n\n{reply}"
        decoder.roots.append(Script.of(tree := parse(text, vocabulary)))
        decoder.permits = threading.Semaphore(steps)
        return total_tokens(tree)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reasoner, "_new_decoder", lambda _: decoder)
        with serving(folder) as (client, service):
            yield client, script, decoder
            until(lambda: service.load() == {"active": 0, "waiting": 0, "threads": 0})
    assert not decoder.contexts


@pytest.fixture(scope="module", params=["qwen3", "r1"])
def thinker(request, tmp_path_factory):
    with scripted_thinker(tmp_path_factory.mktemp("thinker"), request.param) as served:
        yield served


def received(client, stream, **options):
    """Return a reply's thinking, content, finish reason, token count and metrics."""
    if not stream:
        whole = ask(client, "q", **options)
        message, finish = whole.choices[0].message, whole.choices[0].finish_reason
        texts = message.reasoning_content or "", message.content
        return *texts, finish, whole.usage.completion_tokens, whole.forkwise
    *chunks, last = ask(client, "q", stream=True, stream_options={"include_usage": True}, **options)
    deltas, finish = [c.choices[0].delta for c in chunks], chunks[-1].choices[0].finish_reason
    texts = ("".join(getattr(d, f) or "" for d in deltas) for f in ("reasoning_content", "content"))
    return *texts, finish, last.usage.completion_tokens, chunks[-1].forkwise


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_gets_the_thinking_apart_also_when_it_is_cut_off(thinker, stream):
    client, script, _ = thinker
    tokens = script(THOUGHT, "It is 3.")
    assert received(client, stream, stop=USUAL)[:4] == (THOUGHT, "It is 3.", "stop", tokens)
    script(THOUGHT, "It is 3.")
    thinking, *rest = received(client, stream, max_tokens=20)[:3]
    assert rest == ["", "length"]
    assert thinking.startswith("Question: hm.\n\n<spawn>")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_decoding_and_later_tokens_do_not_count(thinker, stream):
    client, script, decoder = thinker
    tokens = script(THOUGHT, "It is 3. Question:") - 1  # less the end token
    decoder.roots.pop()
    script(THOUGHT, "It is 3. Question:" + " more" * 200, steps=tokens + 5)  # it never gets to end
    *reply, metrics = received(client, stream, stop="Question:")
    assert reply == [THOUGHT, "It is 3. ", "stop", tokens]
    assert (metrics["conclusion"], metrics["status"]) == ("It is 3. ", "complete")


def test_the_thinking_is_streamed_before_it_ends(thinker):
    client, script, decoder = thinker
    script(THOUGHT, "3", steps=8)
    chunks = ask(client, "q", stream=True)
    start = next(text for chunk in chunks if (text := chunk.choices[0].delta.reasoning_content))
    decoder.permits.release(10**6)
    assert start + "".join(c.choices[0].delta.reasoning_content or "" for c in chunks) == THOUGHT
