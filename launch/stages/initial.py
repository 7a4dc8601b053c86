"""Writing the model that a run starts from."""

from pathlib import Path

import torch

from forkwise.configs.schema import Config, InferenceConfig
from forkwise.launch.inputs.gather import Inputs
from forkwise.models.context import check_prompts, usable_prompts
from forkwise.models.init import add_tags, new_model
from forkwise.models.load import load_model, save_model
from forkwise.models.metadata import ModelMetadata, read_metadata
from forkwise.models.support import enable_trees
from forkwise.tasks.held_out import ProblemSet


def write_initial_model(config: Config, inputs: Inputs, target: Path) -> None:
    """Fill the empty folder `target` with the model that the first stage trains."""
    torch.manual_seed(config.seed)
    vocabulary = inputs.tokenizer().vocabulary
    if config.model.name is None:
        model, metadata = new_model(config.model.scratch, vocabulary.tokenizer), ModelMetadata()
    else:
        model, base_vocabulary = load_model(config.model.name)
        metadata = read_metadata(config.model.name)
        add_tags(model, base_vocabulary.tokenizer)
    enable_trees(model)
    # Check every stage's prompts before any training. Generated problems are too many to check.
    for name, stage in inputs.train.items():
        if name not in inputs.syntheses:
            rows = [problem for problem in stage if problem.source]
            usable_prompts(rows, model.config, vocabulary, f"stages.{name}")[1].report()
    for held_out in inputs.held_out.values():
        if isinstance(held_out, ProblemSet):
            check_prompts([*held_out.test, *held_out.validation], model.config, vocabulary)
    template = metadata.inference.template | config.template
    settings = InferenceConfig(config.threads, config.latency, template=template)
    first = config.tasks_of(next(iter(config.stages))).values()
    save_model(target, model, vocabulary, ModelMetadata(settings, metadata.tasks).trained_on(first))
