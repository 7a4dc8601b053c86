"""Writing the model that a run starts from."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from forkwise.configs.schema import Config, InferenceConfig
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.context import check_prompts
from forkwise.models.init import add_tags, new_config, new_model
from forkwise.models.load import load_model, load_model_config, save_model
from forkwise.models.metadata import ModelMetadata, read_metadata
from forkwise.models.support import enable_trees
from forkwise.tasks.held_out import ProblemSet


def initial_config(config: Config, inputs: Inputs, folder: RunFolder) -> PreTrainedConfig:
    """Describe the model that the run starts from, whether or not it has been written."""
    if folder.begun():
        return load_model_config(folder.initial_model)
    if config.model.name is not None:
        return load_model_config(config.model.name)
    return new_config(config.model.scratch, inputs.tokenizer().vocabulary.tokenizer)


def write_initial_model(config: Config, inputs: Inputs, target: Path) -> None:
    """Fill the empty folder `target` with the model that the first stage trains.

    A base keeps its dtype, so that its weights stay memory-mapped from the reading to the writing.
    """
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
        metadata = read_metadata(config.model.name)
        if model.dtype.itemsize < 4:
            metadata = replace(metadata, base_dtype=str(model.dtype).removeprefix("torch."))
        else:  # perhaps a model that forkwise trained, which remembers its own base's dtype
            model.float()
        add_tags(model, base_vocabulary.tokenizer)
    enable_trees(model)
    inputs.check_prompts()
    for held_out in inputs.held_out.values():
        if isinstance(held_out, ProblemSet):
            check_prompts([*held_out.test, *held_out.validation], model.config, vocabulary)
    template = metadata.inference.template | config.template
    settings = InferenceConfig(config.threads, config.latency, template=template)
    first = config.tasks_of(next(iter(config.stages))).values()
    save_model(target, model, vocabulary, replace(metadata, inference=settings).trained_on(first))
