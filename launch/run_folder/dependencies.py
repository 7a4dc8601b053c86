"""The settings that a stage's weights, a merge's weights and their scores depend on.

A setting counts unless it is known not to. Those that only choose the data or the base model are
left out, since the data and the model themselves are compared.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from forkwise.configs.load import flatten
from forkwise.configs.schema import AUTO, Config, GrpoStage, SftStage, Stage
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.run_folder.history import READ_HISTORY, is_corrected, merge_method

Settings = dict[str, Any]  # by dotted key

SAMPLING = ("eval.samples", "eval.temperature", "eval.top_p", "eval.top_k")
_ANSWERING = ("seed", "engine.dtype", "threads.", "latency.", *SAMPLING)
_BY_ACTIVATIONS = ("merge.strength", "merge.tokens", "merge.check.")
_TEACHER_CONNECTION = ("url", "key_variable", "concurrency", "retries", "timeout", "cache")


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key)]


def all_settings(config: Config) -> Settings:
    return dict(flatten(asdict(config)))


def has_teacher(stage: Stage) -> bool:
    return isinstance(stage, SftStage) and stage.traces == "teacher"


def samples_answers(stage: Stage) -> bool:
    """Whether a stage's model follows from answers that it samples, and that its task judges."""
    return not isinstance(stage, SftStage) or stage.traces == "self" or stage.keep_best


def score_settings(config: Config) -> Settings:
    """Return the settings that decide a given model's answers to given problems."""
    return {key: value for key, value in all_settings(config).items() if key.startswith(_ANSWERING)}


def stage_settings(config: Config, name: str) -> Settings:
    """Return the settings that decide a stage's weights, given its data and its starting model."""
    return {k: v for k, v in all_settings(config).items() if _shapes_weights(k, config, name)}


def merge_settings(config: Config, stage: str) -> Settings:
    """Return the settings that decide a merge's weights, given the models that it reads."""
    method, step = merge_method(config, stage), config.step_of(stage)
    step_key = f"merge.step of {stage}"  # which `stages.<name>.merge_step` may set too
    settings: Settings = {"merge.method": method, step_key: step}
    if method == "gcwm-activations" and not is_corrected(config, stage):
        settings["merge.tokens"] = config.merge.tokens  # of the moments that it stores
    elif method == "gcwm-activations":
        settings |= {k: v for k, v in all_settings(config).items() if k.startswith(_BY_ACTIVATIONS)}
    if method in READ_HISTORY:
        settings["merge.memory"] = config.merge.memory
        settings["merge.max_correction"] = config.merge.max_correction
    if step == AUTO:
        settings |= dict(flatten(asdict(config.merge.auto), "merge.auto.")) | score_settings(config)
    return settings


def _shapes_weights(key: str, config: Config, name: str) -> bool:
    stage = config.stages[name]
    match key.split("."):
        case ["stages", _, "micro_tokens" | "merge_step"]:
            return False
        case ["stages", owner, "eval_every"]:
            return owner == name and stage.keep_best
        case ["stages", owner, *_]:
            return owner == name
        case ["task", "name" | "options", *_]:
            return not stage.tasks
        case ["tasks", label, "name" | "options", *_]:
            return label in stage.tasks
        case ["model", "scratch", _]:
            return config.model.name is None
        case ["model" | "task" | "tasks" | "retention" | "benchmarks" | "merge", *_]:
            return False
        case ["teacher", setting]:
            return has_teacher(stage) and setting not in _TEACHER_CONNECTION
        case ["threads", "max_width" | "max_depth"]:
            return samples_answers(stage) or has_teacher(stage)
        case ["threads", "max_tokens" | "max_total_tokens"] | ["latency", _]:
            return samples_answers(stage)
        case ["reward", _]:
            return isinstance(stage, GrpoStage) and not key.startswith(MAY_CHANGE)
        case ["eval", _]:
            return stage.keep_best and key in SAMPLING
        case ["lora", "alpha"]:
            return bool(config.lora.rank)
    # A resume may change the dtype, but it is no mere matter of where a stage runs.
    return key == "engine.dtype" or not key.startswith(MAY_CHANGE)
