"""A GGUF file gives llama.cpp the tokenizer's own ids and stops, or it is refused."""

import json
from random import Random
from urllib.request import Request, urlopen

import pytest
from gguf import GGUFReader
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN

from forkwise import UserError
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.gguf import check_gguf, write_gguf
from forkwise.models.init import add_tag_tokens
from tests.commands import needs_llama
from tests.llama_server import serving
from tests.support import plain_model

LLAMA3 = QWEN.replace(r"\p{N}|", r"\p{N}{1,3}|")
LETTERS = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO = (
    rf"{LETTERS}{UPPER}*{LOWER}+|{LETTERS}{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"aeTt019²½.,/\\{}=-'é\t\r", *["the", "The", "McCoy", "'s", "'LL", "2024", "3.14"]]
PIECES += [" ", " ", " ", "  ", "\n", "\n\n", "\xa0", "Ж", "жук", "数学", "🙂", "<spawn>", "</s>"]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
STOPS = ["</s>", "<|over|>", "<|out|>", "<|done|>"]


def texts(seed, count):
    rng = Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) for _ in range(count)]


def wrapped(backend):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.add_tokens(STOPS, special_tokens=True)
    add_tag_tokens(tokenizer)
    return tokenizer


def byte_level(*steps, normalizer=None, **options):
    """Its merges are learned with no splitting, so that any other split gives other ids."""
    backend = Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre.ByteLevel(False, use_regex=False)
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(0, 2000), trainer)
    backend.pre_tokenizer, backend.normalizer = pre.Sequence(list(steps)), normalizer
    return wrapped(backend)


def split_by(pattern, **options):
    split = pre.Split(Regex(pattern), "isolated")
    return byte_level(split, pre.ByteLevel(False, use_regex=False), **options)


def sentence_piece(normalizer=None, splitter=None, unlisted=0):
    """As transformers converts one, but with ids that do not follow the order of merging."""
    trained = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False)
    plain = [text.replace("<spawn>", "").replace("</s>", "") for text in texts(0, 2000)]
    trained.train_from_iterator([t.replace(" ", SPACE).replace("🙂", "") for t in plain], trainer)
    ranks = trained.get_vocab()
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=ranks.get)
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(ranks)]
    rows = {piece: row for row, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(rows, merges[unlisted:], byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    return wrapped(backend)


def marking(*first):
    return normalizers.Sequence([*first, normalizers.Replace(" ", SPACE)])


def metaspace(scheme):
    return pre.Metaspace(prepend_scheme=scheme, split=False)


def stripping():
    tokenizer = split_by(QWEN)
    tokenizer.add_tokens([AddedToken("<|user|>", rstrip=True)], special_tokens=True)
    return tokenizer


def closing():
    tokenizer = split_by(QWEN)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", tokenizer.eos_token_id)]
    )
    return tokenizer


WRITTEN = {
    "gpt-2": lambda: byte_level(pre.ByteLevel(False)),
    "smollm": lambda: byte_level(pre.Digits(True), pre.ByteLevel(False)),
    "qwen": lambda: split_by(QWEN, normalizer=normalizers.NFC()),
    "llama 3": lambda: split_by(LLAMA3, ignore_merges=True),
    "llama 3, always merging": lambda: split_by(LLAMA3),
    "llama 2": lambda: sentence_piece(marking(normalizers.Prepend(SPACE))),
    "no prefix": lambda: sentence_piece(marking()),
    "metaspace, never": lambda: sentence_piece(splitter=metaspace("never")),
}
REFUSED = {
    "nemo": (lambda: split_by(NEMO, ignore_merges=True), "pre-tokenizer"),
    "two digits": (lambda: split_by(QWEN.replace(r"\p{N}|", r"\p{N}{1,2}|")), "pre-tokenizer"),
    "whole words": (lambda: split_by(QWEN, ignore_merges=True), "pre-tokenizer"),
    "runs of digits": (lambda: byte_level(pre.Digits(), pre.ByteLevel(False)), "Digits, ByteLevel"),
    "prefix": (lambda: byte_level(pre.ByteLevel(True)), "pre-tokenizer"),
    "no bytes": (lambda: byte_level(pre.Whitespace()), "Whitespace"),
    "lower case": (lambda: split_by(QWEN, normalizer=normalizers.Lowercase()), "Lowercase"),
    "unigram": (lambda: wrapped(Tokenizer(models.Unigram([("a", 0.0)], 0))), "Unigram"),
    "suffix": (lambda: wrapped(Tokenizer(models.BPE(end_of_word_suffix="_"))), "end_of_word"),
    "stripping": (stripping, "beside it"),
    "closing": (closing, "adds tokens"),
    "metaspace, first": (lambda: sentence_piece(splitter=metaspace("first")), "Metaspace"),
    "metaspace, always": (lambda: sentence_piece(splitter=metaspace("always")), "Metaspace"),
    "fewer merges": (lambda: sentence_piece(marking(), unlisted=1), "merges"),
}


def write(folder, tokenizer, stops=()):
    model = plain_model("llama", vocab_size=len(tokenizer) + 3)
    write_gguf(model, ModelVocabulary(tokenizer, stops), path := folder / "model.gguf")
    return path


def post(server, route, **body):
    key = {"Authorization": f"Bearer {server.key}"}
    with urlopen(Request(server.url.replace("v1", route), json.dumps(body).encode(), key)) as reply:
        return json.load(reply)


@needs_llama
@pytest.mark.parametrize("kind", WRITTEN)
def test_llama_cpp_gives_the_ids_of_the_tokenizer(tmp_path, kind):
    tokenizer = WRITTEN[kind]()
    with serving(write(tmp_path, tokenizer)) as server:
        for text in texts(1, 300):
            found = post(server, "tokenize", content=text, add_special=True)["tokens"]
            assert found == tokenizer.encode(text), repr(text)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_tokenizer_that_llama_cpp_cannot_repeat_is_refused(tmp_path, kind):
    make, cause = REFUSED[kind]
    with pytest.raises(UserError, match=cause):
        write(tmp_path, make())
    assert not list(tmp_path.iterdir())


def test_a_run_that_could_not_be_written_as_gguf_does_not_start(tmp_path, forkwise):
    tokenizer = REFUSED["nemo"][0]()
    tokenizer.save_pretrained(base := tmp_path / "base")
    plain_model("llama", vocab_size=len(tokenizer)).save_pretrained(base)
    settings = f"model.name={base}", f"run.dir={tmp_path / 'run'}", "export.gguf=true"
    short = "stages.sft.steps=1", "stages.grpo.steps=1", "threads.max_tokens=400"
    result = forkwise("run", "smoke", *settings, *short)
    assert (result.code, "pre-tokenizer" in result.err) == (2, True), result.err
    assert not (tmp_path / "run").exists()


def test_every_stop_token_is_stored_or_the_model_is_refused(tmp_path):
    tokenizer = WRITTEN["qwen"]()
    stops = tokenizer.convert_tokens_to_ids(STOPS)
    fields = GGUFReader(write(tmp_path, tokenizer, stops[:3])).fields
    keys = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
    assert [fields[key].contents() for key in keys] == stops[:3]
    with pytest.raises(UserError, match="3 stop tokens, and the model has 4"):
        write(tmp_path, tokenizer, stops)


@needs_llama
def test_llama_cpp_stops_at_each_stop_token(tmp_path):
    tokenizer = WRITTEN["qwen"]()
    tokens = tokenizer.convert_tokens_to_ids(STOPS)
    with serving(write(tmp_path, tokenizer, tokens[:3])) as server:
        replies = [
            server.complete(prompt=[70], n_predict=4, temperature=0, logit_bias=[[token, 100]])
            for token in tokens
        ]
    assert [reply["stop_type"] for reply in replies] == ["eos", "eos", "eos", "limit"]


def test_biases_that_llama_cpp_would_not_load_are_refused():
    with pytest.raises(UserError, match="attention_bias"):
        check_gguf(plain_model("qwen3", use_sliding_window=False, attention_bias=True).config)
