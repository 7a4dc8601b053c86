"""Training text against what transformers renders from the same conversation."""

from functools import cache

import pytest

from forkwise.configs.schema import Latency, Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.data.response import build_response
from forkwise.data.template_arguments import set_template_arguments
from forkwise.data.text import parse, render
from forkwise.data.tokenization import training_trace
from forkwise.data.trace import Span, Thread, Trace, forks
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.models.init import add_tag_tokens
from tests.templates import TEMPLATES, tokenizer_for

HISTORY = (("system", "Be exact."), ("user", "Hello"), ("assistant", "Hi"))
THINKING, REPLY = "Add them.", "The answer is 5."
BLOCK = f"<think>\n{THINKING}\n</think>\n{REPLY}"
FORK = spawn([Branch("a", "2", "2"), Branch("b", "3", "3")])
FAMILIES = ["qwen3", "r1", "llama", "gpt-oss"]


@cache
def words(family, **arguments):
    add_tag_tokens(tokenizer := tokenizer_for(family))
    set_template_arguments(tokenizer, arguments)
    return ModelVocabulary(tokenizer)


def trained(vocabulary, text):
    return training_trace(Problem("2+3?", "5", text=text, history=HISTORY), vocabulary, Threads())


def rendered(vocabulary, reply=None):
    messages = [{"role": role, "content": text} for role, text in (*HISTORY, ("user", "2+3?"))]
    messages += [{"role": "assistant", **reply}] if reply else []
    return vocabulary.tokenizer.apply_chat_template(messages, add_generation_prompt=not reply)[
        "input_ids"
    ]


@pytest.mark.parametrize(
    ("family", "arguments", "text", "message"),
    [
        ("qwen3", {}, BLOCK, {"reasoning_content": THINKING, "content": REPLY}),
        ("qwen3", {}, REPLY, {"content": REPLY}),
        ("qwen3", {"enable_thinking": False}, REPLY, {"content": REPLY}),
        ("llama", {}, BLOCK, {"content": BLOCK}),
        ("llama", {}, f" {REPLY}\n", {"content": f" {REPLY}\n"}),
        ("gpt-oss", {}, BLOCK, {"thinking": THINKING, "content": REPLY}),
        ("gpt-oss", {"reasoning_effort": "high"}, REPLY, {"content": REPLY}),
    ],
)
def test_the_training_ids_are_those_of_the_template(family, arguments, text, message):
    vocabulary = words(family, **arguments)
    trace, expected = trained(vocabulary, text), rendered(vocabulary, message)
    ours = [*trace.prompt, *trace.root.parts[0].ids]
    assert list(trace.prompt) == rendered(vocabulary)
    assert ours == expected[: len(ours)]
    assert vocabulary.decode(ours[-1:]) == TEMPLATES[family][1]
    assert not vocabulary.decode(expected[len(ours) :]).strip()


@pytest.mark.parametrize("family", ["qwen3", "r1", "llama"])
@pytest.mark.parametrize(
    "opening", ["<think>\n", "<think>", "<Think>\n", "", "<think>\n<think>\n", " \n<think>"]
)
def test_a_think_block_is_opened_once_and_closed(family, opening):
    vocabulary = words(family)
    trace = trained(vocabulary, f"{opening}{THINKING}{FORK}So 5.</think>{REPLY}")
    text = vocabulary.decode(trace.prompt) + render(trace.root, vocabulary)
    assert text.lower().count("think>") == 2
    assert text.index("<think>") < text.index(FORK) < text.index("</think>") < text.index(REPLY)
    assert len(forks(trace.root)) == 1


def test_a_plain_trace_closes_the_block_that_the_prompt_opens():
    trace = trained(vocabulary := words("r1"), REPLY)
    text = vocabulary.decode(trace.prompt) + render(trace.root, vocabulary)
    assert text.endswith(f"<think>\n\n</think>\n\n{REPLY}")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_own_text_trains_as_it_was_sampled(family):
    trace = trained(vocabulary := words(family), f"<think>\n{FORK}So 5.\n</think>\n{REPLY}")
    assert trained(vocabulary, render(trace.root, vocabulary)) == trace


@pytest.mark.parametrize("family", FAMILIES)
def test_a_special_token_in_a_trace_stays_text(family):
    end = TEMPLATES[family][1]
    trace = trained(vocabulary := words(family), f"<think>a{end}</think>b{end}c")
    assert trace.root.parts[0].ids.count(vocabulary.end) == 1
    assert render(trace.root, vocabulary).count(end) == 2


def test_thinking_is_not_trained_where_it_is_switched_off():
    with pytest.raises(UserError, match="switches that off"):
        trained(words("qwen3", enable_thinking=False), BLOCK)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("thinking", [r"Is it \boxed{7}?", rf"{FORK}\boxed{{7}}", f"Hm.{FORK}"])
def test_the_conclusion_is_the_reply_and_is_empty_while_the_model_thinks(family, thinking):
    vocabulary = words(family)
    whole = trained(vocabulary, f"<think>{thinking}</think>{REPLY}")
    assert build_response("?", whole, vocabulary, Latency()).conclusion == REPLY
    opening = vocabulary.reply_format().before_thinking
    *earlier, last = parse(opening + thinking + r"\boxed{7}", vocabulary).parts
    unclosed = Trace(whole.prompt, Thread((*earlier, Span(last.ids, sampled=True))))
    assert build_response("?", unclosed, vocabulary, Latency()).conclusion == ""


@pytest.mark.parametrize("family", TEMPLATES)
def test_every_turn_reaches_the_model_whatever_the_template_makes_of_system_turns(family):
    turns = [*HISTORY, ("system", "Now in French."), ("user", "2+3?")]
    prompt = words(family).decode(words(family).conversation(turns))
    assert [prompt.count(text) for _, text in turns] == [1] * len(turns)


@pytest.mark.parametrize(
    ("family", "arguments", "shown"),
    [
        ("llama", {}, "Today Date: 01 Jan 2025"),
        ("llama", {"date_string": '{{ 1 + 1 }}\n%} "é'}, 'Today Date: {{ 1 + 1 }}\n%} "é'),
        ("gpt-oss", {}, "Current date: 2025-01-01"),
        ("gpt-oss", {"today": "2031-02-03"}, "Current date: 2031-02-03"),
        ("gpt-oss", {"reasoning_effort": "low"}, "Reasoning: low"),
    ],
)
def test_arguments_and_the_date_are_the_templates_defaults(family, arguments, shown):
    assert shown in words(family).decode(rendered(words(family, **arguments)))


def test_an_argument_can_still_be_passed_and_can_be_set_again():
    set_template_arguments(tokenizer := tokenizer_for("qwen3"), {"enable_thinking": False})
    messages = [{"role": "user", "content": "?"}]
    asking = {"tokenize": False, "add_generation_prompt": True}
    stock = tokenizer_for("qwen3").apply_chat_template(messages, **asking)
    assert tokenizer.apply_chat_template(messages, **asking) == stock + "<think>\n\n</think>\n\n"
    assert tokenizer.apply_chat_template(messages, **asking, enable_thinking=True) == stock
    set_template_arguments(tokenizer, {"enable_thinking": True})
    assert tokenizer.apply_chat_template(messages, **asking) == stock


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("qwen3", {"enable_thinkng": False}, "Did you mean 'enable_thinking'"),
        ("qwen3", {"messages": "x"}, "no such argument"),
        ("llama", {"today": "tomorrow"}, "must be a date"),
    ],
)
def test_a_bad_argument_is_named(family, arguments, message):
    with pytest.raises(UserError, match=message):
        words(family, **arguments)
