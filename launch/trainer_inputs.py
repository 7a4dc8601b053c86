"""The model and the datasets that a program gives a trainer, made ready as a run's would be."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from datasets import Dataset
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from forkwise.configs.schema import Config, SftStage
from forkwise.data.loaders.columns import answer_key, read_problem
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.prompts import read_conversation
from forkwise.data.loaders.rows import GivenRows
from forkwise.data.problems import Problem
from forkwise.data.tokenization import TraceTokenizer
from forkwise.data.trace import Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.launch.inputs.collect import accept_traces
from forkwise.launch.inputs.fit import fit_forks, fit_token_limits, mark_misfits
from forkwise.launch.inputs.tokens import RunTokens
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.trainer_settings import STAGE
from forkwise.models.context import context_length
from forkwise.models.init import add_tag_tokens, add_tags
from forkwise.models.load import load_model, load_vocabulary, vocabulary_of
from forkwise.models.metadata import ModelMetadata, read_metadata
from forkwise.tasks.held_out import digest_of
from forkwise.tasks.synthesis.synthesize import synthesize
from forkwise.tasks.task import Task, reader_of

ModelSource = str | Path | PreTrainedModel


@dataclass
class TaggedModel:
    """A model with the control tags, and what a model folder would hold beside its weights."""

    model: PreTrainedModel
    vocabulary: ModelVocabulary
    metadata: ModelMetadata

    def remember(self) -> None:
        """Let the next trainer that gets this model object go on with its tags and settings."""
        vars(self.model)["forkwise"] = self.vocabulary, self.metadata


def tagged_model(source: ModelSource, tokenizer: PreTrainedTokenizerBase | None) -> TaggedModel:
    """Load a model unless it is one, and add the tags that it lacks, in place."""
    model = load_model(source, None)[0] if isinstance(source, str | Path) else source
    _check_trainable(model)
    name = str(source) if model is not source else model.name_or_path or ""
    own: PreTrainedTokenizerBase | None = None
    if remembered := vars(model).get("forkwise"):
        own, metadata = remembered[0].tokenizer, remembered[1]
    else:
        metadata = (read_metadata(name) if name else ModelMetadata()).stored_in(str(model.dtype))
        with suppress(UserError) if tokenizer else nullcontext():
            own = load_vocabulary(name, model.config).tokenizer if name else None
    if own and tokenizer and _without_tags(own) == _without_tags(tokenizer):
        # Only the model's own tokenizer shows which tags it has learned. The given one may be its
        # base model's, or have got the tags from another trainer.
        add_tags(model, own)
        add_tag_tokens(tokenizer)
    if not (tokenizer := tokenizer or own):
        raise UserError(
            "the model was not loaded by name, so give its tokenizer as processing_class"
        )
    add_tags(model, tokenizer)
    tagged = TaggedModel(model, vocabulary_of(tokenizer, model.generation_config), metadata)
    tagged.remember()
    return tagged


def frozen_twin(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model, but share its weights, which a `Policy` replaces before it trains them.

    A full copy would take host memory for a whole model on every rank.
    """
    return deepcopy(model, {id(p): nn.Parameter(p.data, False) for p in model.parameters()})


def dataset_problems(
    dataset: Any, name: str, task: Task, config: Config, *, gold: bool | None = None
) -> list[Problem]:
    """Read a dataset's rows as those of a file.

    If `gold` is true a row needs a gold answer, and if it is false a prompt will do. Otherwise
    it needs a gold or a response.
    """
    if not isinstance(dataset, Dataset):
        raise UserError(f"{name} must be a datasets.Dataset, not a {type(dataset).__name__}")
    own_reader, columns = reader_of(task), config.task.columns

    def read_prompt(row: Mapping[str, Any]) -> Problem | None:
        if problem := own_reader(row) if own_reader else None:
            return problem
        with suppress(UserError):
            if read_problem(dict(row), columns, answer_key([dict(row)]), _ignore).answer:
                return None
        chat = read_conversation(dict(row), _ignore)
        return Problem(chat.question, "", history=chat.history, fault="it has no gold answer")

    reader = read_prompt if gold is False else own_reader
    return read_problems(GivenRows(name, dataset), reader, columns, need_gold=bool(gold))


def sft_tokens(
    problems: Sequence[Problem],
    task: Task,
    config: Config,
    tagged: TaggedModel,
    unset: Collection[str],
    folder: Path,
) -> RunTokens:
    """Check and tokenize the traces, and fit the `unset` settings of `config.threads` to them."""
    stage, rules = config.stages[STAGE], config.threads
    assert isinstance(stage, SftStage)
    fit_forks(rules, [problems], unset)
    marked = mark_misfits(STAGE, problems, rules, begun=False)
    made = synthesize(task, marked, stage.spawn_share, rules, Random(config.seed))
    traces = {STAGE: accept_traces(STAGE, made)}
    tokenizer = TraceTokenizer(context_length(tagged.model.config), tagged.vocabulary, rules)
    tokens = RunTokens(
        RunFolder(folder), lambda: tokenizer, traces, {STAGE: digest_of(made.traces)}
    )
    fit_token_limits(rules, traces, tokens, unset)
    return tokens


def _check_trainable(model: PreTrainedModel) -> None:
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise UserError(
            "the model has an adapter. Fold it into the weights, as a trainer's `save_model` "
            "does, and give that folder. To train a new adapter, set lora.rank."
        )
    if getattr(model, "is_quantized", False) or len({p.device for p in model.parameters()}) > 1:
        raise UserError(
            "the model is quantized, or spread over devices. Load it with no quantization_config "
            "and no device_map, and save memory with lora.rank or sharding."
        )


def _without_tags(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    tags = {tag.value for tag in Tag}
    return {token: index for token, index in tokenizer.get_vocab().items() if token not in tags}


def _ignore(note: str) -> None:
    pass
