"""How text, control tags and prompts become token ids."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from forkwise.data.chat_template import END_THINK, THINK, ChatTemplate, ReplyFormat
from forkwise.data.problems import Turn
from forkwise.data.trace import RUNTIME_TAGS, Ids, Tag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Vocabulary(Protocol):
    """What the grammar and the text form need from a tokenizer."""

    ids: Mapping[Tag, int]
    tags: Mapping[int, Tag]
    end: int  # closes a synthesized response
    ends: frozenset[int]  # any of these closes a sampled one
    thinking_marks: tuple[str, str]  # the texts that open and close a think block

    def encode(self, text: str) -> Ids:
        """Encode plain text, in which anything that looks like a tag stays text."""

    def decode(self, ids: Sequence[int]) -> str: ...


class Characters:
    """A vocabulary of one token per character, for reading traces without a model."""

    def __init__(self) -> None:
        self.end = sys.maxunicode + 1
        self.ends = frozenset([self.end])
        self.thinking_marks = THINK, END_THINK
        self.tags: Mapping[int, Tag] = dict(enumerate(Tag, self.end + 1))
        self.ids: Mapping[Tag, int] = {tag: token for token, tag in self.tags.items()}

    def encode(self, text: str) -> Ids:
        return tuple(map(ord, text))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(chr, ids))


CHARACTERS = Characters()


class Stretches(Characters):
    """A vocabulary of one token for each stretch of text between two tags.

    It gives a trace's shape and its text far faster than `CHARACTERS`, and no lengths. It keeps
    what it has encoded, so make one for each trace.
    """

    def __init__(self) -> None:
        vars(self).update(vars(CHARACTERS))
        self._texts: list[str] = []

    def encode(self, text: str) -> Ids:
        self._texts.append(text)
        return (-len(self._texts),) if text else ()  # the tags' ids are positive

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._texts[-token - 1] for token in ids)


class ModelVocabulary:
    """A model's tokenizer. One that lacks the control tags gives a model that never forks."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.special = re.compile("|".join(map(re.escape, special)))
        known = {tag: special[tag] for tag in Tag if tag in special}
        forks = known.keys() >= set(Tag) - {Tag.RACE, Tag.END_RACE}  # it may spawn, and never race
        self.ids: Mapping[Tag, int] = known if forks else {}
        self.tags: Mapping[int, Tag] = {token: tag for tag, token in self.ids.items()}
        self.end = special[self._end_of_turn()]
        self.ends = frozenset([self.end, special[str(tokenizer.eos_token)], *stops])
        self.thinking_marks = self.reply_format().marks()

    def encode(self, text: str) -> Ids:
        return self._encode(text, split_special=True)

    def encode_template(self, text: str) -> Ids:
        """Encode the chat template's own text, in which special tokens are recognised."""
        return self._encode(text, split_special=False)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def prompt(self, question: str) -> Ids:
        return self.conversation([("user", question)])

    def conversation(self, turns: Sequence[Turn]) -> Ids:
        """Encode a prompt in the model's chat template, or if it has none, one turn per line."""
        if not self.tokenizer.chat_template:
            start = self.tokenizer.bos_token_id
            lines = "".join(f"{text}\n" for _, text in turns)
            return (*([] if start is None else [start]), *self.encode(lines))
        turns = self._template.fitted(turns)
        if not any(self.special.search(text) for _, text in turns):
            return self.encode_template(self._template.render(turns))
        # Encode in pieces, so that special tokens spelled out inside a turn stay plain text.
        marked = [(role, f"\0{number}\0") for number, (role, _) in enumerate(turns)]
        ids: list[int] = []
        for index, piece in enumerate(self._template.render(marked).split("\0")):
            ids += self.encode(turns[int(piece)][1]) if index % 2 else self.encode_template(piece)
        return tuple(ids)

    def reply_format(self, turns: Sequence[Turn] = ()) -> ReplyFormat:
        """The text that the chat template writes around a reply to these turns."""
        return self._template.reply_format(turns) if self.tokenizer.chat_template else ReplyFormat()

    def text_start(self) -> Ids:
        """The BOS token, if the tokenizer puts one before plain text."""
        start = self.tokenizer.bos_token_id
        return (start,) if self.tokenizer.encode("")[:1] == [start] else ()

    def never_sampled(self, rows: int) -> list[int]:
        """The ids that the sampler masks: runtime tags, and LM head rows that have no token."""
        runtime = [token for tag, token in self.ids.items() if tag in RUNTIME_TAGS]
        return [*runtime, *range(len(self.tokenizer), rows)]

    def _encode(self, text: str, *, split_special: bool) -> Ids:
        """Encode with the Rust tokenizer itself, which is twice as fast if it finds no offsets."""
        if not self.tokenizer.is_fast:
            options = {"add_special_tokens": False, "split_special_tokens": split_special}
            return tuple(self.tokenizer(text, **options)["input_ids"])
        # transformers leaves the options of its latest call on the Rust tokenizer.
        backend = self.tokenizer.backend_tokenizer
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if backend.encode_special_tokens != split_special:
            backend.encode_special_tokens = split_special
        return tuple(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _end_of_turn(self) -> str:
        """The token that closes a reply, which in some chat templates is not the EOS token."""
        closing = self.special.search(self.reply_format().after_reply)
        return closing[0] if closing else str(self.tokenizer.eos_token)
