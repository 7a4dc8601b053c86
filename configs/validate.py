"""Checking settings: each against the schema's choices and ranges, and their combinations."""

import math
import re
from dataclasses import fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

from forkwise.configs.schema import AUTO, Config, GrpoStage, Retention, TaskConfig
from forkwise.errors import UserError, suggest


def is_step(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def check_values(section: Any, prefix: str = "") -> None:
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        allowed = get_args(field.type) or (field.type,)
        if is_dataclass(value):
            check_values(value, f"{key}.")
        elif key in ("stages", "benchmarks"):
            for name, entry in value.items():
                check_values(entry, f"{key}.{name}.")
        elif "step" in field.metadata:
            if not (is_step(value) or value == AUTO or value is field.default):
                raise UserError(f"{key} must be {AUTO} or a number of at least 0, not {value}")
        elif get_origin(field.type) is Literal and value not in allowed:
            raise UserError(f"{key} must be one of {', '.join(map(str, allowed))}, not {value}")
        elif "range" in field.metadata:
            if type(value) not in (int, *allowed):
                raise UserError(f"{key} cannot be {value!r}")
            low, high = field.metadata["range"]
            if value is not None and (not low <= value <= high or value == math.inf):
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{key} must be {wanted}, not {value}")


def check_combinations(config: Config) -> None:
    scratch = config.model.scratch
    if scratch.width % (2 * scratch.heads):
        raise UserError("model.scratch.width must be a multiple of twice model.scratch.heads")
    taught = any(getattr(stage, "traces", None) == "teacher" for stage in config.stages.values())
    if taught != bool(config.teacher.url):
        raise UserError("teacher.url and stages.<name>.traces=teacher go together: set both")
    if (config.vllm.mode == "server") != bool(config.vllm.url):
        raise UserError("vllm.url and vllm.mode=server go together: set both")
    if re.search("[@?]", config.vllm.url or ""):
        raise UserError("vllm.url takes no user name, password or query: the run would store it")
    if config.vllm.mode != "none" and config.threads.join == "cache":
        raise UserError("threads.join=cache stitches KV caches together, which vLLM cannot do")
    if config.lora.rank and config.model.name is None:
        raise UserError("lora.rank needs a trained model to adapt: set model.name")
    if not (steps := config.merge.auto.steps) or not all(map(is_step, steps)):
        raise UserError("merge.auto.steps must list one or more numbers of at least 0")
    if "initial" in config.stages:
        raise UserError("stages.initial: the first model has that name; choose another")
    _check_tasks(config)
    for name in config.stages:
        _check_stage(config, name)
    check_sharding(config)


def _check_stage(config: Config, name: str) -> None:
    stage, key = config.stages[name], f"stages.{name}"
    if stage.keep_best and not stage.eval_every:
        raise UserError(f"{key}.keep_best chooses by validation scores: set {key}.eval_every")
    for label, task in config.tasks_of(name).items():
        if stage.eval_every and not config.validation_problems(task):
            section = f"tasks.{label}" if stage.tasks else "task"
            raise UserError(
                f"{key}.eval_every needs validation problems. Name a file as {section}.validation, "
                f"or set eval.validation=100 to keep up to 100 rows of {task.train} out of training"
            )
    if isinstance(stage, GrpoStage):
        if stage.updates % stage.minibatches:
            raise UserError(
                f"{key}.updates={stage.updates} must be a multiple of {key}.minibatches="
                f"{stage.minibatches}, so that every rollout is trained on equally often"
            )
        if stage.minibatches > stage.traces_per_step():
            count = stage.traces_per_step()
            raise UserError(f"{key}.minibatches is more than the {count} rollouts of a step")


def _check_tasks(config: Config) -> None:
    for name, stage in config.stages.items():
        for label in stage.tasks:
            if not isinstance(label, str) or label not in config.tasks:
                hint = suggest(str(label), config.tasks) if config.tasks else "There are none."
                raise UserError(f"stages.{name}.tasks: '{label}' is no key of `tasks`. {hint}")
        if len(set(stage.tasks)) > 1 and getattr(stage, "traces", None) != "task":
            raise UserError(f"stages.{name}.tasks: only SFT on the tasks' own traces takes several")
    named = {label for stage in config.stages.values() for label in stage.tasks}
    if unused := [label for label in config.tasks if label not in named]:
        raise UserError(
            f"tasks.{unused[0]}: no stage lists it in its `tasks`. To score it alone, "
            "name it under `retention`"
        )
    own, all_named = config.task.stored_name(), all(s.tasks for s in config.stages.values())
    if all_named and config.task != TaskConfig():
        raise UserError("task: every stage lists its own `tasks`, so this one would not be used")
    if own in config.tasks and not all_named:
        raise UserError(f"tasks.{own}: the scores of `task` go under that name; choose another")
    for label, retention in config.retention.items():
        if label in config.all_tasks():
            raise UserError(f"retention.{label}: a task's scores go under that name already")
        if retention.text and retention != Retention(retention.text):
            raise UserError(f"retention.{label}: give either text, or problems and their task")


def check_vllm_url(url: str | None, machines: int) -> None:
    if machines > 1 and re.match(r"\w+://localhost", url or ""):  # a placeholder
        raise UserError(
            "vllm.url: forward a port from every machine to the server with `ssh -L`, and give "
            "http://127.0.0.1:PORT. Whoever reaches the server can replace its weights"
        )


def check_sharding(config: Config) -> None:
    sharding, ranks = config.sharding, config.launch.ranks
    if ranks % sharding.tensor:
        raise UserError(f"sharding.tensor={sharding.tensor} does not divide launch.ranks={ranks}")
    if sharding.offload_optimizer and not sharding.zero:
        raise UserError("sharding.offload_optimizer needs a sharding.zero of 1 or more")
    if sharding.offload_parameters and sharding.zero != 3:
        raise UserError("sharding.offload_parameters needs sharding.zero=3")
    if sharding.tensor > 1 and config.lora.rank:
        raise UserError("sharding.tensor cannot split LoRA's layers: use sharding.zero")
    for name, stage in config.stages.items():
        traces = stage.traces_per_step()
        if stage.optimizer == "muon" and (config.uses_deepspeed() or config.lora.rank):
            raise UserError(
                f"stages.{name}.optimizer: muon needs whole matrices on one process; "
                "use adamw with launch.ranks, sharding, lora or vllm"
            )
        if isinstance(stage, GrpoStage) and traces % ranks:
            raise UserError(
                f"stages.{name}: its {traces} rollouts a step do not split evenly "
                f"over launch.ranks={ranks}"
            )
        if traces < ranks // sharding.tensor:
            raise UserError(
                f"stages.{name}: its {traces} traces a step are too few for launch.ranks={ranks}"
            )
