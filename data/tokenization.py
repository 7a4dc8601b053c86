"""Tokenizing a problem's trace for SFT, exactly as the model's chat template would."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forkwise.configs.schema import Threads
from forkwise.data.chat_template import END_THINK, THINK, ReplyFormat
from forkwise.data.packing import pack
from forkwise.data.problems import Problem
from forkwise.data.stored import TraceRow
from forkwise.data.text import parse
from forkwise.data.trace import Ids, Tag, Trace
from forkwise.data.vocabulary import ModelVocabulary, Stretches
from forkwise.errors import UserError

_THINK_TAG = re.compile(f"{THINK}|{END_THINK}", re.IGNORECASE)


class SftExample(NamedTuple):
    problem: Problem  # with its trace in `text`
    trace: Trace  # the tokenized prompt and response


def training_trace(problem: Problem, vocabulary: ModelVocabulary, rules: Threads) -> Trace:
    """Tokenize the prompt and response that SFT trains on, or raise a `UserError` with why not."""
    turns = problem.turns()
    prompt, form = vocabulary.conversation(turns), vocabulary.reply_format(turns)
    encoder = _WithTemplateTokens(vocabulary)
    before, thinking, after, reply = _pieces(problem.text, form)
    ending = form.after_reply.partition(vocabulary.decode([vocabulary.end]))
    text = encoder.marked(before) + thinking + encoder.marked(after) + reply
    text += encoder.marked(ending[0]) if ending[1] else ""
    return Trace(prompt, parse(text, encoder, rules))


def split_thinking(text: str) -> tuple[str, str] | None:
    """Split a trace into thinking and reply, or return None. The opening tag may be missing."""
    tags = [tag.lower() for tag in _THINK_TAG.findall(text)]
    if not tags:
        return None
    if END_THINK not in tags:
        raise UserError("the think block is never closed")
    if tags.index(END_THINK) != len(tags) - 1:
        raise UserError("the trace has more than one think block")
    *thoughts, reply = _THINK_TAG.split(text)
    thinking = "".join(thoughts)
    try:
        if Tag.TASK in thinking:
            parse(thinking, Stretches())
    except UserError:
        raise UserError("the think block ends inside a thread") from None
    if not reply.strip():
        raise UserError("no reply follows the think block")
    return thinking, reply


def _pieces(text: str, form: ReplyFormat) -> tuple[str, str, str, str]:
    """Split a response into the template's opening, the thinking, its closing, and the reply."""
    if form.before_thinking and END_THINK not in form.after_thinking:  # it may be the model's own
        text = text.replace(form.before_thinking, THINK).replace(form.after_thinking, END_THINK)
        text = text.removeprefix(form.without_thinking)
    if (split := split_thinking(text)) is None:
        return form.without_thinking, "", "", text.strip() if form.trims else text
    thinking, reply = split
    if form.verbatim:
        return THINK, thinking, END_THINK, reply.rstrip() if form.trims else reply
    if not thinking.strip():
        return form.without_thinking, "", "", reply.strip()
    if form.before_thinking is None:
        raise UserError("the trace has thinking, and the chat template switches that off")
    return form.before_thinking, thinking.strip(), form.after_thinking, reply.strip()


class _WithTemplateTokens:
    """A vocabulary that encodes the template's special tokens as such, and a trace's as text.

    The text between them is encoded in one piece, as it is when the template's output is.
    """

    def __init__(self, vocabulary: ModelVocabulary) -> None:
        self._vocabulary = vocabulary
        self._mark = secrets.token_hex()  # a delimiter that no trace can contain
        self.ids, self.tags = vocabulary.ids, vocabulary.tags
        self.end, self.ends = vocabulary.end, vocabulary.ends
        self.thinking_marks = vocabulary.thinking_marks

    def marked(self, template_text: str) -> str:
        mark = self._mark
        return self._vocabulary.special.sub(lambda found: mark + found[0] + mark, template_text)

    def encode(self, text: str) -> Ids:
        vocabulary, ids = self._vocabulary, list[int]()
        for index, piece in enumerate(text.split(self._mark)):
            ids += vocabulary.encode_template(piece) if index % 2 else vocabulary.encode(piece)
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids)


@dataclass(frozen=True)
class TraceTokenizer:
    """A model's vocabulary and context window, with the rules that its traces are built by."""

    context_length: int
    vocabulary: ModelVocabulary
    rules: Threads

    def trace_or_reason(self, problem: Problem) -> Trace | str:
        """Return the problem's tokenized trace, or the reason why SFT cannot train on it."""
        try:
            trace = training_trace(problem, self.vocabulary, self.rules)
        except UserError as error:
            return f"because {error}"
        if pack(trace).extent() > self.context_length:
            return overflow_reason(self.context_length)
        return trace

    def row(self, problem: Problem) -> TraceRow:
        """Tokenize a problem's trace into the row that is stored for it."""
        result = self.trace_or_reason(problem)
        return TraceRow.of(result) if isinstance(result, Trace) else TraceRow(reason=result)

    def digest(self) -> str:
        """Hash all that decides a trace's tokens, alike before and after a model is saved."""
        vocabulary, rules = self.vocabulary, self.rules
        tokenizer = vocabulary.tokenizer
        if tokenizer.is_fast:
            # The rest is padding, truncation and the tokens put around a text, and is never used.
            stored = json.loads(tokenizer.backend_tokenizer.to_str())
            steps = [
                stored[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")
            ]
        else:
            steps = [type(tokenizer).__name__, tokenizer.get_vocab()]
        template = [tokenizer.chat_template, tokenizer.special_tokens_map, sorted(vocabulary.ends)]
        limits = [self.context_length, rules.max_width, rules.max_depth, rules.context, rules.join]
        text = json.dumps([steps, template, limits], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()


def overflow_reason(context_length: int) -> str:
    return f"that overflow the model's context of {context_length} tokens"
