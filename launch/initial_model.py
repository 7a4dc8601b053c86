"""The model that a run starts from."""

from pathlib import Path
from typing import Any

import torch

from forkwise.configs.schema import Config, Usage
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.folder import load_model
from forkwise.engine.settings import Settings, read_settings, write_settings
from forkwise.engine.support import check_prompts, enable_trees
from forkwise.launch.inputs import Inputs, texts_of
from forkwise.rl.setup import add_tags, new_model, new_tokenizer
from forkwise.tasks.held_out import ProblemSet


def write_initial_model(config: Config, inputs: Inputs, target: Path) -> None:
    """Fill the empty folder `target` with the model that the first stage trains."""
    torch.manual_seed(config.seed)
    problems = [problem for stage in inputs.train.values() for problem in stage]
    if config.model.name is None:
        tokenizer: Any = new_tokenizer(texts_of(problems))
        model, tasks = new_model(config.model.scratch, tokenizer), {}
    else:
        model, vocabulary = load_model(config.model.name)
        tokenizer, tasks = vocabulary.tokenizer, read_settings(config.model.name).tasks
        add_tags(model, tokenizer)
    enable_trees(model)
    # Now, and not when a later stage comes to them. Drawn training problems are too many.
    checked = [problem for problem in problems if problem.source]
    for held_out in inputs.held_out.values():
        if isinstance(held_out, ProblemSet):
            checked += [*held_out.test, *held_out.validation]
    check_prompts(checked, model.config, ModelVocabulary(tokenizer))
    settings = Settings(Usage(config.threads, config.latency), tasks)
    first = config.tasks_of(next(iter(config.stages))).values()
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)
    write_settings(target, settings.trained_on(first))
