"""A tokenizer in the terms of GGUF, or a refusal where llama.cpp would give other ids.

A GGUF file does not describe how text is split. It names one of the ways that llama.cpp has built
in, so a tokenizer is written only if its whole description is that of one of them.
"""

import json
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError

_Description = dict[str, Any]  # a part of tokenizer.json

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_IGNORED_OPTIONS = ("trim_offsets",)  # it changes offsets, but no token id


def _byte_level(use_regex: bool) -> _Description:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _word_splitter(digits: str) -> list[_Description]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, _byte_level(use_regex=False)]


# llama.cpp's name, the pre-tokenizer's steps, and whether a word in the vocabulary skips merging.
# Its `tekken` and `gpt-4o` are left out: they tell upper from lower case in ASCII only.
_PRE_TOKENIZERS = [
    ("gpt-2", [_byte_level(use_regex=True)], False),
    ("smollm", [{"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True)], False),
    ("qwen2", _word_splitter(r"\p{N}"), False),
    ("llama-bpe", _word_splitter(r"\p{N}{1,3}"), True),
    ("dbrx", _word_splitter(r"\p{N}{1,3}"), False),
]

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "never", "split": False}
# The normalizer's and pre-tokenizer's steps, and whether a space is put before each piece of text.
_SENTENCE_PIECES = [
    ([{"type": "Prepend", "prepend": _SPACE}, _MARK_SPACES], True),
    ([_MARK_SPACES], False),
    ([_METASPACE], False),
]


@dataclass(frozen=True)
class GgufTokenizer:
    vocabulary: ModelVocabulary
    model: str  # llama.cpp's name for the algorithm
    merges: list[list[str]]
    pre_tokenizer: str = ""
    space_prefix: bool = False

    def write(self, writer: GGUFWriter, rows: int) -> None:
        """Add the tokenizer to a file whose model has `rows` embeddings."""
        vocabulary = self.vocabulary
        tokenizer: Any = vocabulary.tokenizer
        spelled = {row: token for token, row in tokenizer.get_vocab().items()}
        tokens = [spelled.get(row, f"[unused {row}]") for row in range(rows)]
        kinds = [TokenType.NORMAL if row in spelled else TokenType.UNUSED for row in range(rows)]
        for row, added in tokenizer.added_tokens_decoder.items():
            kinds[row] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        writer.add_tokenizer_model(self.model)
        if self.model == "gpt2":
            writer.add_tokenizer_pre(self.pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        elif self.model == "llama":
            # The token with the best score is merged first.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, 0)) for token in tokens])
            writer.add_add_space_prefix(self.space_prefix)
            for row in tokenizer.convert_tokens_to_ids(_BYTES):
                kinds[row] = TokenType.BYTE
        else:
            tokens = [
                repr(token.encode())[2:-1] if kind is TokenType.NORMAL else token
                for token, kind in zip(tokens, kinds, strict=True)
            ]
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        stops = [vocabulary.end, *sorted(vocabulary.ends - {vocabulary.end})]
        for key, stop in zip(_STOP_KEYS, stops, strict=False):
            writer.add_uint32(key, stop)
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        writer.add_add_bos_token(bool(vocabulary.text_start()))


def gguf_tokenizer(vocabulary: ModelVocabulary) -> GgufTokenizer:
    """Find the tokenizer of llama.cpp that gives the same ids as this one, or refuse it."""
    tokenizer: Any = vocabulary.tokenizer
    if len(vocabulary.ends) > len(_STOP_KEYS):
        raise UserError(
            f"GGUF holds {len(_STOP_KEYS)} stop tokens, and the model has {len(vocabulary.ends)}"
        )
    if not tokenizer.is_fast:
        raise _refusal("it has no tokenizer.json")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    model = described["model"]
    if model["type"] != "BPE":
        raise _refusal(f"it is a {model['type']} tokenizer, and not BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise _refusal(f"it sets {option}")
    for added in described["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            raise _refusal(f"its token {added['content']} depends on the text beside it")
    if tuple(tokenizer.encode("")) != vocabulary.text_start():
        raise _refusal("it adds tokens to a text other than a start token")
    normalizer = _steps(described["normalizer"], "normalizers")
    splitter = _steps(described["pre_tokenizer"], "pretokenizers")
    if model["byte_fallback"]:
        return _sentence_piece(vocabulary, described, [*normalizer, *splitter])
    if normalizer not in ([], [{"type": "NFC"}]):  # Qwen's, which leaves composed text as it is
        raise _refusal(f"llama.cpp lacks its normalizer, {_named(normalizer)}")
    if model["ignore_merges"] and not model["merges"] and _named(splitter) == "Split":
        return GgufTokenizer(vocabulary, "rwkv", [])  # whole words, as a model from scratch has
    for name, *known in _PRE_TOKENIZERS:
        if known == [splitter, model["ignore_merges"]]:
            return GgufTokenizer(vocabulary, "gpt2", model["merges"], name)
    raise _refusal(f"its pre-tokenizer ({_named(splitter)}) is none that llama.cpp repeats exactly")


def _sentence_piece(
    vocabulary: ModelVocabulary, described: _Description, steps: list[_Description]
) -> GgufTokenizer:
    prefix = next((prefix for known, prefix in _SENTENCE_PIECES if known == steps), None)
    if prefix is None or (prefix and any(t["normalized"] for t in described["added_tokens"])):
        raise _refusal(f"llama.cpp puts spaces elsewhere than its pre-tokenizer ({_named(steps)})")
    model = described["model"]
    pieces = model["vocab"].keys() - {added["content"] for added in described["added_tokens"]}
    halves = {(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))}
    # llama.cpp reads no merges here: it joins any two pieces that spell a third.
    joinable = {pair for pair in halves if pieces.issuperset(pair)}
    unlisted = joinable - set(map(tuple, model["merges"]))
    if model["ignore_merges"] or unlisted or not model["vocab"].keys() >= set(_BYTES):
        raise _refusal("its merges or its bytes are not those of SentencePiece")
    return GgufTokenizer(vocabulary, "llama", model["merges"], space_prefix=prefix)


def _steps(part: _Description | None, members: str) -> list[_Description]:
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for member in part[members] for step in _steps(member, members)]
    return [{key: value for key, value in part.items() if key not in _IGNORED_OPTIONS}]


def _named(steps: list[_Description]) -> str:
    return ", ".join(step["type"] for step in steps) or "none"


def _refusal(reason: str) -> UserError:
    return UserError(
        f"GGUF is not written for this tokenizer, since llama.cpp would give other ids: {reason}. "
        "The model can be exported without GGUF."
    )
