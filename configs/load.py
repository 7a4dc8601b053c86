"""From a recipe and `key=value` overrides to a checked `Config`."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from forkwise.configs.deepspeed import adopt_deepspeed_file
from forkwise.configs.hostfile import read_hosts
from forkwise.configs.schema import (
    RETIRED_METHODS,
    STAGE_KINDS,
    Benchmark,
    Config,
    Merge,
    Retention,
    Stage,
    TaskConfig,
)
from forkwise.configs.validate import check_combinations, check_values
from forkwise.errors import UserError, suggest

RECIPES = Path(__file__).parent / "recipes"

# A stored config spells out every section, as no recipe does.
STORED_SECTIONS = {
    "run",
    "model",
    "task",
    "threads",
    "teacher",
    "stages",
    "slurm",
    "vllm",
    "export",
}

Section = TypeVar("Section")

_FREE_FORM = re.compile(r"(?:(task|(tasks|retention|benchmarks)\.\w+)\.options|template)")
_PATHS = re.compile(
    r"run\.(dir|reuse)|model\.name|launch\.hostfile|sharding\.deepspeed|reward\.function"
    r"|(task|tasks\.\w+)\.(name|train|test|validation)"
    r"|(retention|benchmarks)\.\w+\.(text|problems|task)"
)
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)


def packaged_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(recipe: str, overrides: Sequence[str] = (), ranks: int | None = None) -> Config:
    """Load and check a recipe with its overrides. `ranks` is the world size from a launcher."""
    config = read_config(recipe, overrides)
    adopt_deepspeed_file(config.sharding)
    if ranks is None and config.launch.hostfile:
        ranks = sum(read_hosts(config.launch.hostfile).values())
    config.launch.ranks = ranks or config.launch.ranks
    check_values(config)
    check_combinations(config)
    return config


def read_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """Apply the recipe, then the overrides, to the defaults, opening no file that they name."""
    path = _find(recipe)
    with _named_errors(str(path)):
        given = reduce(_override, overrides, _read(path))
        if (method := OmegaConf.select(given, "merge.method")) in RETIRED_METHODS:
            raise UserError(f"merge.method: {method} is removed. Set it to {Merge.method}")
        values: Any = OmegaConf.to_container(given)
        blank = Config(
            stages=_blank_stages(values),
            tasks={name: TaskConfig() for name in _names(values, "tasks")},
            retention={name: Retention() for name in _names(values, "retention")},
            benchmarks={name: Benchmark() for name in _names(values, "benchmarks")},
        )
        config = _apply(blank, given)
    config.run.dir = config.run.dir or str(Path("runs", path.stem))
    _expand_home(config)
    return config


def given_keys(recipe: str, overrides: Sequence[str] = ()) -> set[str]:
    """The dotted keys that a recipe or its overrides set. All others are left to forkwise."""
    values: Any = OmegaConf.to_container(reduce(_override, overrides, _read(_find(recipe))))
    return {key for key, _ in flatten(values)}


def read_stored_config(path: Path) -> Config:
    """Read the settings of a run folder. One with no `eval.subset` scored the first rows."""
    return deepcopy(_parse_stored_config(path, path.read_bytes()))


@lru_cache(maxsize=8)
def _parse_stored_config(path: Path, content: bytes) -> Config:
    """Parse a file once for each `content`. A command reads it many times, and parsing is slow."""
    config = read_config(str(path))
    config.eval.subset = OmegaConf.select(_read(path), "eval.subset", default="first")
    return config


def override(settings: Section, overrides: Sequence[str]) -> Section:
    """Return a copy of any record of settings, with each `key=value` applied."""
    with _named_errors("the settings"):
        return _apply(settings, reduce(_override, overrides, OmegaConf.create()))


def to_yaml(config: Config, unset: Collection[str] = ()) -> str:
    """Write settings as a recipe, without the keys in `unset`. A `${` in a value stays text."""
    values = asdict(config)
    for section, key in (name.split(".") for name in unset):
        del values[section][key]
    return OmegaConf.to_yaml(_escaped(values))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each nested setting with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _escaped(value: Any) -> Any:
    """The value with each `${` escaped, so that OmegaConf takes it as text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _apply(defaults: Section, given: DictConfig) -> Section:
    values: Any = OmegaConf.to_container(given)
    _check_keys(values, known := asdict(cast(Any, defaults)))
    # The defaults may come from a model folder, which must not read the environment.
    layers = OmegaConf.structured(defaults), _escaped(known), given
    merged = OmegaConf.to_object(OmegaConf.merge(*layers))
    check_values(merged)
    return cast(Section, merged)


@contextmanager
def _named_errors(otherwise: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or otherwise}: {str(error).splitlines()[0]}") from None


def _find(recipe: str) -> Path:
    if recipe in packaged_recipes():
        return RECIPES / f"{recipe}.yaml"
    if not Path(recipe).is_file():
        hint = suggest(recipe, packaged_recipes())
        raise UserError(f"'{recipe}' is neither a file nor a packaged recipe. {hint}")
    return Path(recipe)


def _read(path: Path) -> DictConfig:
    try:
        recipe = OmegaConf.load(path)
    except (yaml.YAMLError, UnicodeDecodeError, OSError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path}: not a UTF-8 YAML recipe: {reason}") from None
    if not isinstance(recipe, DictConfig):
        raise UserError(f"{path}: a recipe maps keys to values; this is a list")
    if recipe.keys() >= STORED_SECTIONS:
        _migrate(recipe)
    return recipe


def _migrate(stored: DictConfig) -> None:
    """Bring the settings that an earlier release stored into today's form."""
    if OmegaConf.select(stored, "merge.method") in RETIRED_METHODS:
        stored.merge.method = Merge.method  # for the merges that the run has yet to make
    for stage in stored.stages.values() if isinstance(stored.stages, DictConfig) else ():
        if isinstance(stage, DictConfig) and stage.get("kind") == "grpo":
            stage.setdefault("plan_weight", 0.0)  # it trained with no loss on the plan


def _override(given: DictConfig, text: str) -> Any:
    if not re.match(r"[\w.-]+=", text):
        raise UserError(f"'{text}' is not of the form key=value")
    key, _, value = text.partition("=")
    if _PATHS.fullmatch(key) and value not in ("", "null"):
        text = f"{key}={json.dumps(value, ensure_ascii=False)}"  # YAML would read 2024_01 as 202401
    elif _FREE_FORM.fullmatch(key) or key in ("tasks", "retention", "benchmarks"):
        OmegaConf.update(given, key, {}, merge=False)  # the recipe's entries must be able to go
    try:
        return OmegaConf.merge(given, OmegaConf.from_dotlist([text]))
    except TypeError:
        raise UserError(f"{text}: a list cannot replace a section, nor a section a list") from None
    except yaml.YAMLError:
        raise UserError(f"{text}: the value is not valid YAML; put it in quotes") from None


def _expand_home(config: Config) -> None:
    """Expand `~` in paths, which a shell leaves alone after `run.dir=`, as YAML does."""
    for path, value in flatten(asdict(config)):
        if _PATHS.fullmatch(path) and value and value.startswith("~"):
            section, *label, key = path.split(".")
            record = getattr(config, section)[label[0]] if label else getattr(config, section)
            setattr(record, key, os.path.expanduser(value))  # noqa: PTH111


def _names(values: Mapping[str, Any], section: str) -> list[str]:
    """The user's own keys in a section, which name folders and columns."""
    entries = values.get(section, {})
    if not isinstance(entries, dict):
        raise UserError(f"{section}: a recipe maps names of your choice to their settings")
    for name in entries:
        if not _NAME.fullmatch(str(name)):
            raise UserError(f"{section}.{name}: write a name with letters, digits and underscores")
    return list(entries)


def _blank_stages(values: Mapping[str, Any]) -> dict[str, Stage]:
    """A stage with default settings, which depend on its kind, for each stage of the recipe."""
    if not values.get("stages"):
        raise UserError("stages: a recipe maps one or more stage names to their settings")
    blank: dict[str, Stage] = {}
    for name in _names(values, "stages"):
        stage = values["stages"][name]
        kind = stage.get("kind") if isinstance(stage, dict) else None
        if kind is None:
            hint = f" {suggest(name, blank)}" if blank else ""
            raise UserError(f"stages.{name}: a new stage needs a kind, sft or grpo.{hint}")
        if str(kind) not in STAGE_KINDS:
            hint = suggest(str(kind), STAGE_KINDS)
            raise UserError(f"stages.{name}.kind: unknown kind '{kind}'. {hint}")
        blank[name] = STAGE_KINDS[kind]()
    return blank


def _check_keys(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    known = dict(flatten(defaults))
    for key, value in flatten(given):
        free = re.match(rf"{_FREE_FORM.pattern}\.", key) and key.partition(".")[0] in defaults
        if key in known or free:
            continue
        inside = [name for name in known if name.startswith(f"{key}.")]
        if not inside:
            raise UserError(f"unknown key '{key}'. {suggest(key, known, otherwise=defaults)}")
        if value != {}:
            raise UserError(f"{key} is a section, not a value: set a key such as {inside[0]}")
