"""The checkpoint that a run starts from: a pretrained model or a new one, with the control tags."""

import string
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from forkwise.configs.schema import Config, Scratch
from forkwise.data.template_arguments import set_template_arguments
from forkwise.data.trace import Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.models.metadata import read_metadata

# A word, or a number with the sign before it (" =7", "^12"), or any one character.
_PIECE = r" ?[^\s\w<>]?\d+| ?[^\W\d]+|[\s\S]"
_MAX_WORDS = 4096
_START, _END, _UNKNOWN = "<s>", "</s>", "<unk>"


def starting_vocabulary(
    config: Config, texts: Iterable[str]
) -> tuple[PreTrainedConfig, ModelVocabulary]:
    """Return the config and vocabulary of the model that a run starts from, reading no weights.

    A model that is made from scratch takes its tokens from `texts`.
    """
    if config.model.name is not None:
        return tagged_vocabulary(config.model.name, config.template)
    set_template_arguments(tokenizer := new_tokenizer(texts), config.template)
    return new_config(config.model.scratch, tokenizer), ModelVocabulary(tokenizer)


def tagged_vocabulary(
    name: str, template: Mapping[str, Any]
) -> tuple[PreTrainedConfig, ModelVocabulary]:
    """Load a model's config and vocabulary, adding the tags and further template arguments."""
    model = load_model_config(name)
    own = load_vocabulary(name, model, read_metadata(name).inference.template | dict(template))
    add_tag_tokens(own.tokenizer)
    return model, ModelVocabulary(own.tokenizer, own.ends)


def new_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Build a tokenizer with a token for each common piece of the texts. Others are spelled out."""
    split = pre_tokenizers.Split(Regex(_PIECE), behavior="isolated")
    counts = Counter(piece for text in texts for piece, _ in split.pre_tokenize_str(text))
    words = {word for word, _ in counts.most_common(_MAX_WORDS)}
    pieces = [_START, _END, _UNKNOWN, *sorted({*words, *"".join(counts), *string.printable})]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token=_UNKNOWN, ignore_merges=True))
    backend.pre_tokenizer = split
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_START,
        eos_token=_END,
        pad_token=_END,
        unk_token=_UNKNOWN,
        chat_template=(
            "{{ bos_token }}{% for m in messages %}{{ m.content }}"
            "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
        ),
    )


def new_model(shape: Scratch, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    return LlamaForCausalLM(new_config(shape, tokenizer))


def new_config(shape: Scratch, tokenizer: PreTrainedTokenizerBase) -> LlamaConfig:
    """Add the tags to the tokenizer, and configure a Llama for it. The tags' rows start random."""
    add_tag_tokens(tokenizer)
    return LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.mlp,
        max_position_embeddings=shape.context,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        initializer_range=shape.init_std,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )


@torch.no_grad()
def add_tags(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Add the control tags. A tag's embedding and head rows start as the mean of its spelling's."""
    known = tokenizer.get_vocab()
    new_tags = [tag.value for tag in Tag if tag not in known]
    spellings = {tag: tokenizer.encode(tag, add_special_tokens=False) for tag in new_tags}
    add_tag_tokens(tokenizer)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {*embedding.parameters(), *head.parameters()}
    for tag, spelling in spellings.items():
        for table in tables:
            table[tokenizer.convert_tokens_to_ids(tag)] = table[spelling].mean(0)


def add_tag_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    tokenizer.add_tokens([tag.value for tag in Tag], special_tokens=True)
