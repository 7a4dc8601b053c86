"""Which settings and problems a run that has begun may change, and refusing the others."""

from collections.abc import Collection, Mapping
from typing import Any

from forkwise.configs.schema import AUTO, Config, GrpoStage
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.run_folder.dependencies import SAMPLING, all_settings, differing
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, merge_name
from forkwise.launch.run_folder.segments import fewest_steps, known_steps, raised_stage


def check_steps(folder: RunFolder, config: Config) -> None:
    """Refuse fewer steps for a stage that has begun, and more for one that another builds on."""
    for name in [name for name in folder.begun() if name in config.stages]:
        before, now = known_steps(folder, name), config.stages[name].steps
        advice = "Choose another run.dir, where run.reuse can take the stages before it"
        if name not in folder.finished():
            advice = f"To start that stage again, delete {folder.checkpoints(name)}"
        if now < (fewest := fewest_steps(folder, name)):
            fault = "can only be raised"
            if fewest < before:
                fault = f"has trained too far for fewer than {fewest}"
            if (kept := folder.stage(merge_name(f"{name}-at-{now}"))).is_dir():
                advice = f"Its result after {now} steps is in {kept}"
        elif now > before and name != raised_stage(config, folder):
            fault = "cannot be raised, as a later stage has begun"
        else:
            continue
        raise UserError(f"stages.{name}.steps is {before} in {folder.root}, and {fault}. {advice}")


def refuse_any(folder: RunFolder, changed: list[str]) -> None:
    name, last = next(reversed(folder.begun().items())) if changed else ("", {})
    if last.get("kind") == "unfinished" and all(k.startswith(f"stages.{name}.") for k in changed):
        raise UserError(
            f"{name} has a checkpoint that was trained with other settings: {', '.join(changed)}. "
            f"To start that stage again, delete {folder.checkpoints(name)}"
        )
    if changed and folder.output(folder.config).changed():
        raise UserError(
            f"{folder.config} has changed since the run wrote it, and differs in these settings: "
            f"{', '.join(changed)}. {PUT_BACK}"
        )
    if changed:
        raise UserError(
            f"{folder.root} holds stages that were run with other settings: "
            f"{', '.join(changed)}. Choose another run.dir, where run.reuse can take the stages "
            "that stay the same, or delete that folder."
        )


def changed_settings(folder: RunFolder, config: Config) -> list[str]:
    """List the changed settings that would have altered a finished stage or the checkpoint."""
    begun = folder.begun()
    if not begun:
        return []
    trained = [name for name, stage in begun.items() if stage["kind"] != "merge"]
    if trained != list(config.stages)[: len(trained)]:
        return ["the order of stages"]
    earlier = folder.stored_config()
    changed = changed_keys(earlier, config)
    labels = {label for name in trained for label in earlier.stages[name].tasks}
    labels.update(*folder.scores().values())
    used = [key for key in changed if _was_used(key, earlier, begun, labels)]
    if folder.scores():  # a run's scores must be comparable
        used += [key for key in changed if key in SAMPLING and key not in used]
    # The budget may follow the memory, unless it has chosen the traces of a checkpoint.
    if not any(
        begun[n]["kind"] == "unfinished" and earlier.stages[n].kind == "sft" for n in trained
    ):
        used = [key for key in used if key != "threads.max_total_tokens"]
    from_files = any(task.train for name in trained for task in earlier.tasks_of(name).values())
    if from_files and earlier.validation_size() != config.validation_size():
        used.append("the problems that a step of auto holds out of the training file")
    return used


def changed_keys(earlier: Config, config: Config) -> list[str]:
    return differing(all_settings(earlier), all_settings(config))


def changed_problems(folder: RunFolder, inputs: Inputs) -> list[str]:
    begun = folder.begun()
    scored = folder.initial()["data"] if begun else {}
    return [
        f"the problems of {name}"
        for name, stage in begun.items()
        if stage["kind"] != "merge"
        and stage["data"]
        not in (inputs.digest(name), *(s.data for s in inputs.segments.get(name, ())))
    ] + [
        f"the data of retention.{label}"
        for label, held_out in inputs.held_out.items()
        if label in scored and scored[label] != held_out.digest()
    ]


def _was_used(key: str, earlier: Config, begun: Mapping[str, Any], labels: Collection[str]) -> bool:
    """Whether the work so far depends on a setting. `labels` names the sets that it has used."""
    stages = {name: stage for name, stage in earlier.stages.items() if name in begun}
    chose_best = any(stage.keep_best for stage in stages.values())
    match key.split("."):
        case ["benchmarks", *_]:  # a changed one is scored again, into a file of its own
            return False
        case ["stages", _, "micro_tokens" | "steps"]:  # `check_steps` has the rules for steps
            return False
        case ["eval" | "task", "validation"] | ["tasks", _, "validation"]:
            searched = (earlier.step_of(n) == AUTO for n in stages if merge_name(n) in begun)
            return chose_best or any(searched)
        case ["eval", _] if key in SAMPLING:
            return chose_best
        case ["reward", _] if not any(isinstance(each, GrpoStage) for each in stages.values()):
            return False
        case ["stages", name, "eval_every"]:
            return name in stages and stages[name].keep_best
        case ["tasks" | "retention", *inside]:
            return bool(inside) and inside[0] in labels
        case ["merge", *_]:
            return any(stage["kind"] == "merge" for stage in begun.values())
        case ["stages", name, "merge_step"]:
            return merge_name(name) in begun
        case ["stages", name, _]:
            return name in begun
    return not key.startswith(MAY_CHANGE)
