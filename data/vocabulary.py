"""How text, control tags and prompts become token ids."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from forkwise.data.problems import Turn
from forkwise.data.trace import RUNTIME_TAGS, Ids, Tag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLACEHOLDER = "\x00placeholder\x00"


class Vocabulary(Protocol):
    """What the grammar and the text form need from a tokenizer."""

    ids: Mapping[Tag, int]
    tags: Mapping[int, Tag]
    end: int  # closes a synthesized response
    ends: frozenset[int]  # any of these closes a sampled one

    def encode(self, text: str) -> Ids:
        """Plain text. Whatever looks like a tag stays text."""

    def decode(self, ids: Sequence[int]) -> str: ...


class Characters:
    """One token a character, for reading traces when there is no model at hand."""

    def __init__(self) -> None:
        self.end = sys.maxunicode + 1
        self.ends = frozenset([self.end])
        self.tags: Mapping[int, Tag] = dict(enumerate(Tag, self.end + 1))
        self.ids: Mapping[Tag, int] = {tag: token for token, tag in self.tags.items()}

    def encode(self, text: str) -> Ids:
        return tuple(map(ord, text))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(chr, ids))


class ModelVocabulary:
    """A model's tokenizer. One that lacks the control tags gives a model that never forks."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._special = re.compile("|".join(map(re.escape, special)))
        known = {tag: special[tag] for tag in Tag if tag in special}
        forks = known.keys() >= set(Tag) - {Tag.RACE, Tag.END_RACE}  # it may spawn, and never race
        self.ids: Mapping[Tag, int] = known if forks else {}
        self.tags: Mapping[int, Tag] = {token: tag for tag, token in self.ids.items()}
        self.end = special[self._end_of_turn()]
        self.ends = frozenset([self.end, special[str(tokenizer.eos_token)], *stops])

    def encode(self, text: str) -> Ids:
        return self._encode(text, split_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def prompt(self, question: str) -> Ids:
        return self.conversation([("user", question)])

    def conversation(self, turns: Sequence[Turn]) -> Ids:
        """In the model's chat template, or each turn on a line of its own."""
        if not self.tokenizer.chat_template:
            start = self.tokenizer.bos_token_id
            lines = "".join(f"{text}\n" for _, text in turns)
            return (*([] if start is None else [start]), *self.encode(lines))
        if not any(self._special.search(text) for _, text in turns):
            return self._encode(self._chat(turns))
        # In pieces, so that the template's special tokens count and the turns' do not.
        pieces = self._chat([(role, f"\0{n}\0") for n, (role, _) in enumerate(turns)]).split("\0")
        return tuple(
            token
            for at, piece in enumerate(pieces)
            for token in (self.encode(turns[int(piece)][1]) if at % 2 else self._encode(piece))
        )

    def text_start(self) -> Ids:
        """What the tokenizer puts before plain text."""
        start = self.tokenizer.bos_token_id
        return (start,) if self.tokenizer.encode("")[:1] == [start] else ()

    def never_sampled(self, rows: int) -> list[int]:
        """The runtime's own tags, and output rows that no token stands for."""
        runtime = [token for tag, token in self.ids.items() if tag in RUNTIME_TAGS]
        return [*runtime, *range(len(self.tokenizer), rows)]

    def _encode(self, text: str, split_special_tokens: bool = False) -> Ids:
        return tuple(
            self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=split_special_tokens
            )
        )

    def _chat(self, turns: Sequence[Turn], asking: bool = True) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        return str(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asking
            )
        )

    def _end_of_turn(self) -> str:
        """Some chat templates close a reply with a token other than the tokenizer's EOS."""
        if self.tokenizer.chat_template:
            chat = self._chat([("user", "?"), ("assistant", _PLACEHOLDER)], asking=False)
            if closing := self._special.search(chat.partition(_PLACEHOLDER)[2]):
                return closing[0]
        return str(self.tokenizer.eos_token)
