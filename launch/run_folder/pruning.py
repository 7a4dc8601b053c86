"""Removing the models that `run.keep_models` does not keep, and refusing work that needs them."""

from forkwise.configs.schema import Config
from forkwise.errors import UserError
from forkwise.launch.run_folder.copies import remove_model
from forkwise.launch.run_folder.folder import RunFolder, merge_name
from forkwise.launch.run_folder.history import inputs_after_restart, merge_inputs, surplus_models
from forkwise.launch.run_folder.segments import restart_model


def removable_models(config: Config, folder: RunFolder) -> list[str]:
    """Name the models that the run no longer needs, and that are forkwise's own to remove."""
    finished, pruned = folder.finished(), folder.pruned()
    surplus = surplus_models(config, [*finished])
    outputs = {name: folder.output(folder.stage_model(name)) for name in finished}
    return [
        name
        for name, output in outputs.items()
        if (name in pruned and output.record.exists())  # a kill interrupted its removal
        or (name in surplus and output.owns("config.json") and not _unscored(config, folder, name))
    ]


def prune_models(config: Config, folder: RunFolder) -> None:
    for name in removable_models(config, folder):
        folder.record(name, pruned=True)  # first, so that no kill makes the model look damaged
        remove_model(folder, folder.stage_model(name))


def check_pruning(config: Config, folder: RunFolder) -> None:
    """Refuse work that needs a model which has been removed, or which is going to be."""
    if config.run.keep_models and config.wandb.artifacts and config.wandb.mode != "disabled":
        raise UserError(
            "run.keep_models would remove models that wandb.artifacts has yet to upload. "
            "Leave out one of the two."
        )
    finished = folder.finished()
    pending = [stage for stage in config.stages if merge_name(stage) not in finished]
    reads = {
        stage: (inputs_after_restart if restart_model(folder, stage) else merge_inputs)(
            config, stage
        )
        for stage in pending
    }
    for name in folder.pruned():
        gone = f"{folder.stage_model(name)}, which run.keep_models has removed"
        last = folder.stage_model([*finished][-1])
        again = f"start a new run in another run.dir, with model.name={last}"
        if stage := next((each for each in pending if name in reads[each]), None):
            raise UserError(
                f"stages.{stage}: merge.method={config.merge.method} reads {gone}. "
                f"To train further, {again}"
            )
        if not (rollouts := folder.rollouts(name)).exists():
            raise UserError(
                f"{rollouts} is missing, and came from {gone}. Put it back from a copy."
            )
        if labels := _unscored(config, folder, name):
            raise UserError(
                f"every model of a run is scored on {', '.join(labels)}, and so would be {gone}. "
                f"Leave that out, or {again}"
            )


def _unscored(config: Config, folder: RunFolder, name: str) -> list[str]:
    """List the tasks and retention sets on which a finished model has yet to be evaluated."""
    stage = folder.finished()[name]
    evaluated = stage["eval"] and folder.rollouts(name).exists()
    scored = stage.get("retention", {}) if evaluated else {}
    return [label for label in (*config.all_tasks(), *config.retention) if label not in scored]
