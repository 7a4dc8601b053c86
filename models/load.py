"""Loading a model folder, which is a plain transformers checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME

from forkwise.configs.hub_ids import split_revision
from forkwise.data.template_arguments import set_template_arguments
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.models.metadata import ModelMetadata, write_metadata
from forkwise.models.support import check_architecture


def load_model_config(name: str | Path) -> PreTrainedConfig:
    repo, revision = split_revision(name)
    with _load_errors(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            repo, revision=revision, trust_remote_code=False
        )
    check_architecture(config)
    return config


def load_vocabulary(
    name: str | Path, config: PreTrainedConfig, template: Mapping[str, Any] | None = None
) -> ModelVocabulary:
    """Load a model's tokenizer and stop tokens. `template` sets its chat template's arguments."""
    repo, revision = split_revision(name)
    with _load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(repo, revision=revision, trust_remote_code=False)
    set_template_arguments(tokenizer, template or {})
    return vocabulary_of(tokenizer, _generation_config(name, config))


def vocabulary_of(
    tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig
) -> ModelVocabulary:
    if tokenizer.eos_token is None:
        name = tokenizer.name_or_path
        raise UserError(f"cannot load the model '{name}': its tokenizer has no end token")
    return ModelVocabulary(tokenizer, _stop_tokens(generation))


def load_model(
    name: str | Path, dtype: torch.dtype | None = torch.float32
) -> tuple[PreTrainedModel, ModelVocabulary]:
    """Load a folder or Hub id on the CPU, with the model's own attention.

    With no `dtype`, the weights keep the one that they are stored in, and so stay memory-mapped.
    """
    config = load_model_config(name)
    config.dtype = None  # so that `auto` asks the weights, with which a config may disagree
    vocabulary = load_vocabulary(name, config)
    repo, revision = split_revision(name)
    with _load_errors(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            repo,
            revision=revision,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            # On a GPU the default fetches kernels from the Hub, and so fails offline.
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, loading = loaded
    # transformers would fill these with random numbers.
    mismatched = [key for key, *_ in loading["mismatched_keys"]]
    if unread := sorted([*loading["missing_keys"], *mismatched]):
        raise UserError(
            f"cannot load the model '{name}': {len(unread)} tensors are missing "
            f"or do not have the shape that its config gives, such as {unread[0]}"
        )
    return model, vocabulary


@contextmanager
def _load_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load the model '{name}': {shorten(str(error), 300)}") from error


def save_model(
    folder: Path, model: PreTrainedModel, vocabulary: ModelVocabulary, metadata: ModelMetadata
) -> None:
    """Write a model folder that plain transformers prompts and stops as forkwise does."""
    model.save_pretrained(folder)
    write_side_files(folder, vocabulary, metadata)


def write_side_files(folder: Path, vocabulary: ModelVocabulary, metadata: ModelMetadata) -> None:
    """Add the tokenizer, the stop tokens and forkwise's settings to a saved model."""
    vocabulary.tokenizer.save_pretrained(folder)
    write_stop_tokens(folder, vocabulary)
    write_metadata(folder, metadata)


def write_stop_tokens(folder: Path, vocabulary: ModelVocabulary) -> None:
    """Make stock `generate` stop at every token that ends a reply.

    A base model often lists only the end of a document, and not its template's end of turn.
    """
    generation = _generation_config(folder, load_model_config(folder))
    if vocabulary.ends - set(stops := _stop_tokens(generation)):
        generation.eos_token_id = list(dict.fromkeys([vocabulary.end, *stops, *vocabulary.ends]))
        _write_generation_config(folder, generation)


def suppress_forks(folder: Path, vocabulary: ModelVocabulary) -> None:
    """Make stock `generate` answer in one thread. After a fork that nothing runs, it never ends."""
    generation = _generation_config(folder, load_model_config(folder))
    generation.suppress_tokens = sorted({*(generation.suppress_tokens or ()), *vocabulary.tags})
    _write_generation_config(folder, generation)


def _write_generation_config(folder: Path, generation: GenerationConfig) -> None:
    generation._from_model_config = False  # or transformers may derive it again
    generation.to_json_file(folder / GENERATION_CONFIG_NAME)


def _generation_config(name: str | Path, config: PreTrainedConfig) -> GenerationConfig:
    repo, revision = split_revision(name)
    try:
        return GenerationConfig.from_pretrained(repo, revision=revision)
    except OSError:
        return GenerationConfig.from_model_config(config)


def _stop_tokens(generation: GenerationConfig) -> list[int]:
    stops = generation.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())
