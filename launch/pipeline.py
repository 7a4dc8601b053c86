"""A run: train, merge and score each stage in turn, passing over what is already done."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from forkwise.configs.schema import Config, Usage
from forkwise.data.files import appearing, remove, replace_text
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.folder import load_model
from forkwise.engine.settings import Settings, read_settings, write_settings
from forkwise.engine.support import check_prompts, enable_trees
from forkwise.launch.cluster import Cluster
from forkwise.launch.console import quiet_libraries
from forkwise.launch.inputs import Inputs
from forkwise.launch.memory import keep_freed_memory
from forkwise.launch.planning import check_plan, this_device
from forkwise.launch.ranks import check_machine
from forkwise.launch.run import Run
from forkwise.launch.run_folder import RunFolder, merge_name
from forkwise.launch.stage_merging import merge_stage
from forkwise.launch.stage_scoring import score_initial, score_stage
from forkwise.launch.stage_training import train_stage
from forkwise.launch.tracking import tracking
from forkwise.report.page import report_page
from forkwise.rl.setup import add_tags, new_model, new_tokenizer
from forkwise.rl.sharding import name_accelerator
from forkwise.tasks.held_out import ProblemSet


def run_pipeline(
    config: Config, inputs: Inputs, folder: RunFolder, cluster: Cluster | None
) -> None:
    quiet_libraries()
    name_accelerator()
    keep_freed_memory()
    check_machine(config, cluster)
    if not folder.begun():
        _write_initial_model(config, inputs, folder)
    check_plan(config, AutoConfig.from_pretrained(folder.initial_model), this_device(config))
    done = folder.finished()
    running = folder.initial_model
    history: list[tuple[str, Path, Path]] = []
    with tracking(config, folder) as tracker:
        run = Run(config, inputs, folder, tracker)
        score_initial(run)
        for name in config.stages:
            history.append((name, running, run.model(name)))
            if name not in done:
                train_stage(run, name, running, cluster)
            remove(folder.checkpoints(name))
            score_stage(run, name, name)
            if merge_name(name) not in done:
                merge_stage(run, name, history)
            score_stage(run, merge_name(name), name)
            running = run.model(merge_name(name))
        with appearing(folder.model) as partial:
            shutil.copytree(running, partial, dirs_exist_ok=True)
        record = folder.as_record()
        replace_text(folder.report, page := report_page(record))
        tracker.log_pipeline(record, page)


def _write_initial_model(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    folder.forget_initial()
    torch.manual_seed(config.seed)
    problems = [problem for stage in inputs.train.values() for problem in stage]
    if config.model.name is None:
        tokenizer: Any = new_tokenizer(text for p in problems for text in (p.question, p.text))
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
    with appearing(folder.initial_model) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        write_settings(partial, settings.trained_on(first))
