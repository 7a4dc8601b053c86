"""Which of a run's models each merge reads, and which ones the run can therefore do without."""

from collections.abc import Sequence

from forkwise.configs.schema import Config, MergeMethod
from forkwise.launch.run_folder.folder import merge_name, with_merges

READ_HISTORY = ("gcwm", "gcwm-protect")  # the methods that read the earlier stages' updates


def merge_method(config: Config, stage: str) -> MergeMethod:
    """Return the method of a stage's merge. To some, a stage on random weights is the base."""
    from_random = config.model.name is None and stage == next(iter(config.stages))
    return "sum" if from_random and config.merge.method in READ_HISTORY else config.merge.method


def merged_stages(config: Config, stage: str) -> list[str]:
    """List the stages whose updates a stage's merge reads, ending with that stage."""
    if merge_method(config, stage) not in READ_HISTORY:
        return [stage]
    names = list(config.stages)
    return names[config.model.name is None : names.index(stage) + 1]


def remembered_merge(config: Config, stage: str) -> str | None:
    """Name the merge whose stored moments a stage's merge protects.

    That is the latest one on some other task, since a stage is meant to change its own tasks.
    """
    if config.merge.method != "gcwm-activations":
        return None
    names, own = list(config.stages), config.tasks_of(stage).keys()
    others = [name for name in names[: names.index(stage)] if config.tasks_of(name).keys() - own]
    return merge_name(others[-1]) if others else None


def is_corrected(config: Config, stage: str) -> bool:
    """Whether a stage's merge may change its update. Random weights hold nothing to protect."""
    if (method := merge_method(config, stage)) == "gcwm-activations":
        return bool(config.model.name or remembered_merge(config, stage))
    return method != "sum"


def starting_model(config: Config, stage: str) -> str | None:
    """Name the merge that a stage starts from, or return None for the initial model."""
    names = with_merges(config.stages)
    return names[at - 1] if (at := names.index(stage)) else None


def merge_inputs(config: Config, stage: str) -> list[str]:
    """Name the models of stages and merges that a stage's merge reads."""
    pairs = [(starting_model(config, name), name) for name in merged_stages(config, stage)]
    models = [remembered_merge(config, stage), *(name for pair in pairs for name in pair)]
    return [name for name in dict.fromkeys(models) if name]


def inputs_after_restart(config: Config, stage: str) -> list[str]:
    """Name the models that a merge still reads if it may start from the stage's earlier merge."""
    if config.merge.method == "gcwm-activations":
        return [*filter(None, [remembered_merge(config, stage)])]
    is_plain = not is_corrected(config, stage) and config.step_of(stage) == 1
    return [] if is_plain else merge_inputs(config, stage)


def keeps_checkpoint(config: Config, stage: str) -> bool:
    """Whether a finished stage keeps its last checkpoint, so that it can take more steps.

    The checkpoint is of no use without the model that the stage started from, the third latest.
    """
    return stage == [*config.stages][-1] and (config.run.keep_models or 3) >= 3


def surplus_models(config: Config, finished: Sequence[str]) -> list[str]:
    """Name the finished models that are past `run.keep_models`, and that no later merge reads."""
    if config.run.keep_models is None:
        return []
    pending = [stage for stage in config.stages if merge_name(stage) not in finished]
    needed = {name for stage in pending for name in merge_inputs(config, stage)}
    return [name for name in finished[: -config.run.keep_models] if name not in needed]
