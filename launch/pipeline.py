"""A run: train, merge and score each stage in turn, passing over what is already done."""

import shutil
from pathlib import Path

from transformers import AutoConfig

from forkwise.configs.schema import Config
from forkwise.data.files import appearing, remove, replace_text
from forkwise.launch.cluster import Cluster
from forkwise.launch.console import quiet_libraries
from forkwise.launch.initial_model import write_initial_model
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
from forkwise.rl.sharding import name_accelerator


def run_pipeline(
    config: Config, inputs: Inputs, folder: RunFolder, cluster: Cluster | None
) -> None:
    quiet_libraries()
    name_accelerator()
    keep_freed_memory()
    check_machine(config, cluster)
    if not folder.begun():
        folder.forget_initial()
        with appearing(folder.initial_model) as partial:
            write_initial_model(config, inputs, partial)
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
