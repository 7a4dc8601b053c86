"""The pipeline: train, merge and evaluate each stage in turn, skipping what is already done."""

import logging

from transformers import AutoConfig

from forkwise.configs.schema import Config
from forkwise.console import quiet_libraries
from forkwise.launch.distributed.cluster import Cluster
from forkwise.launch.distributed.supervisor import check_machine
from forkwise.launch.inputs.borrow import note_fitting
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.planner.free_space import check_disk
from forkwise.launch.planner.search import check_plan, this_device
from forkwise.launch.run_folder.final_model import write_final_model
from forkwise.launch.run_folder.fingerprints import note_merge, note_scores, note_stage
from forkwise.launch.run_folder.folder import RunFolder, merge_name, with_merges
from forkwise.launch.run_folder.history import keeps_checkpoint
from forkwise.launch.run_folder.loading import load_run
from forkwise.launch.run_folder.pruning import prune_models
from forkwise.launch.run_folder.reuse import take_stages
from forkwise.launch.stages.benchmarks import check_benchmarks, score_benchmarks
from forkwise.launch.stages.context import RunContext
from forkwise.launch.stages.evaluate import score_initial, score_stage
from forkwise.launch.stages.initial import initial_config, write_initial_model
from forkwise.launch.stages.merge import run_merge, start_of
from forkwise.launch.stages.train import run_training
from forkwise.launch.tracking.tracker import tracking
from forkwise.launch.vllm_check import try_vllm
from forkwise.models.cpu.malloc import keep_freed_memory
from forkwise.report.html.page import report_page
from forkwise.rl.checkpoint import prune_checkpoints
from forkwise.rl.distributed.zero import set_deepspeed_accelerator
from forkwise.storage.ownership import NotOwned

_log = logging.getLogger(__name__)


def run_pipeline(
    config: Config, inputs: Inputs, folder: RunFolder, cluster: Cluster | None
) -> None:
    quiet_libraries()
    set_deepspeed_accelerator()
    keep_freed_memory()
    check_machine(config, cluster)
    folder.in_progress.touch()
    _remove_leftovers(config, folder)
    check_disk(config, model := initial_config(config, inputs, folder), folder)
    if not folder.begun():
        folder.forget_initial()
        note_fitting(config, folder, inputs.fitting_key, inputs)
        if inputs.reuse:
            take_stages(config, inputs, folder, inputs.reuse)
            check_disk(config, model, folder)  # only now is it known what space the copies take
        else:
            with folder.output(folder.initial_model).folder() as draft:
                write_initial_model(config, inputs, draft)
    note_scores(config, inputs, folder)
    check_plan(config, AutoConfig.from_pretrained(folder.initial_model), this_device(config))
    done = folder.finished()
    for name, stage in done.items():
        if stage["eval"] and not folder.rollouts(name).exists():
            folder.record(name, eval=None)
    with (
        tracking(config, folder) as tracker,
        RunContext(config, inputs, folder, tracker, cluster) as run,
    ):
        check_benchmarks(run)
        try_vllm(run)
        score_initial(run)
        for name in config.stages:
            if name not in done:
                note_stage(config, inputs, folder, name)
                run_training(run, name, start_of(run, name))
            prune_checkpoints(folder.checkpoints(name), keep_latest=keeps_checkpoint(config, name))
            score_stage(run, name, name)
            prune_models(config, folder)
            if merge_name(name) not in done:
                note_merge(config, inputs, folder, name)
                run_merge(run, name)
            score_stage(run, merge_name(name), name)
            prune_models(config, folder)
        write_final_model(folder, run.model(merge_name([*config.stages][-1])))
        score_benchmarks(run)
        record = load_run(folder)
        page = report_page(record)
        try:
            folder.write_report(page)
        except NotOwned:
            _log.warning(
                "%s is not as forkwise wrote it, and stays. For a new one, move it away and give "
                "`forkwise report`.",
                folder.report,
            )
        tracker.log_pipeline(record, page)
    folder.in_progress.unlink()


def _remove_leftovers(config: Config, folder: RunFolder) -> None:
    """Free the space of what a kill left behind, and of the models that are no longer kept."""
    done = folder.finished()
    for name in config.stages:
        is_needed = name not in done or keeps_checkpoint(config, name)
        prune_checkpoints(folder.checkpoints(name), keep_latest=is_needed)
        folder.full_step(merge_name(name)).remove()
    models = map(folder.stage_model, with_merges(config.stages))
    for model in (folder.initial_model, *models, folder.model):
        folder.output(model).discard_draft()
    prune_models(config, folder)
