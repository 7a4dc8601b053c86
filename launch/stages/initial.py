"""Writing the model that a run starts from."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from forkwise.configs.schema import Config, InferenceConfig
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.run_folder.dependencies import differing
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.context import check_prompts
from forkwise.models.init import add_tags, new_config, new_model
from forkwise.models.load import load_model, load_model_config, save_model
from forkwise.models.metadata import ModelMetadata, read_metadata
from forkwise.models.support import enable_trees
from forkwise.tasks.held_out import ProblemSet

_SET_BY_SAVING = ("architectures", "dtype", "transformers_version")


def initial_config(config: Config, inputs: Inputs, folder: RunFolder) -> PreTrainedConfig:
    """Describe the model that the run starts from, whether or not it has been written."""
    if folder.begun():
        return load_model_config(folder.initial_model)
    if config.model.name is not None:
        return load_model_config(config.model.name)
    return new_config(config.model.scratch, inputs.tokenizer().vocabulary.tokenizer)


def write_initial_model(config: Config, inputs: Inputs, target: Path) -> None:
    """Fill the empty folder `target` with the model that the first stage trains."""
    model, metadata = _initial_model(config, inputs)
    inputs.check_prompts()
    save_model(target, model, inputs.tokenizer().vocabulary, metadata)


def compare_initial_model(
    config: Config, inputs: Inputs, other: RunFolder
) -> tuple[ModelMetadata, str]:
    """Return the starting model's metadata, and the part in which another run's differs, if any."""
    ours, metadata = _initial_model(config, inputs)
    theirs, vocabulary = load_model(other.initial_model, None)
    if replace(inputs.tokenizer(), vocabulary=vocabulary).digest() != inputs.tokenizer().digest():
        made = ", which is made from the problems of all stages"
        return metadata, "its tokenizer" + (" or template" if config.model.name else made)
    before, now = (json.loads(model.config.to_json_string()) for model in (theirs, ours))
    if keys := [key for key in differing(before, now) if key not in _SET_BY_SAVING]:
        return metadata, f"its config ({', '.join(keys)})"
    weights = ours.state_dict()
    # Release 0.1, which kept no records, stored every base in float32.
    is_exact = other.output(other.initial_model).record.exists()
    for name, weight in theirs.state_dict().items():
        if not torch.equal(weight if is_exact else weight.to(weights[name].dtype), weights[name]):
            return metadata, f"its weights ({name})"
    return metadata, ""


def _initial_model(config: Config, inputs: Inputs) -> tuple[PreTrainedModel, ModelMetadata]:
    """Make the starting model. A base keeps its dtype, so that its weights stay memory-mapped."""
    torch.manual_seed(config.seed)
    vocabulary = inputs.tokenizer().vocabulary
    if config.model.name is None:
        model, metadata = new_model(config.model.scratch, vocabulary.tokenizer), ModelMetadata()
    else:
        model, base_vocabulary = load_model(config.model.name, None)
        if hasattr(model, "peft_config"):  # transformers would save the adapter alone
            raise UserError(
                f"model.name: {config.model.name} has an adapter. Fold it into its base with "
                "`forkwise merge BASE ADAPTER --out FOLDER`, and name that folder."
            )
        metadata = read_metadata(config.model.name).stored_in(str(model.dtype))
        if model.dtype.itemsize >= 4:
            model.float()
        add_tags(model, base_vocabulary.tokenizer)
    enable_trees(model)
    for held_out in inputs.held_out.values():
        if isinstance(held_out, ProblemSet):
            check_prompts([*held_out.test, *held_out.validation], model.config, vocabulary)
    template = metadata.inference.template | config.template
    settings = InferenceConfig(config.threads, config.latency, template=template)
    first = config.tasks_of(next(iter(config.stages))).values()
    return model, replace(metadata, inference=settings).trained_on(first)
