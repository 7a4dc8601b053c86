"""Tiny random models under the chat templates of published ones, as TRL ships them."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support import plain_model

# The template's file, and the token that ends a reply.
TEMPLATES = {
    "qwen3": ("qwen3", "<|im_end|>"),
    "r1": ("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "llama": ("llama3_2", "<|eot_id|>"),
    "gpt-oss": ("gptoss", "<|return|>"),
    "gemma": ("gemma", "<end_of_turn>"),
}
_SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\w+_of_turn>")
# As in real tokenizers, a full stop and the line ends after it can be one token.
_PIECE = r" ?\w+| ?[^\s\w]+\n*|\s+"


def tokenizer_for(family):
    """A byte-level tokenizer whose EOS, like a base model's, is not the end of a turn."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    template = (folder / f"{TEMPLATES[family][0]}.jinja").read_text(encoding="utf-8")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["Add them.\n\n\nThe answer is 5.\n" * 50, template], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    if "<think>" in template:
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def save_base_model(folder, family, **changes):
    tokenizer = tokenizer_for(family)
    tokenizer.save_pretrained(folder)
    ids = {f"{kind}_token_id": tokenizer.eos_token_id for kind in ("eos", "pad")}
    shape = {"vocab_size": len(tokenizer), "initializer_range": 0.05, **ids, **changes}
    plain_model("llama", **shape).save_pretrained(folder)
    return folder
