"""A run's settings as a report shows them: without secrets, and beside those of other runs."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from forkwise.configs.load import flatten, to_yaml
from forkwise.configs.schema import Benchmark, Config, Retention, TaskConfig

HIDDEN = "(hidden)"

_SECRET_KEY = re.compile(
    r"(?<![a-z])((api)?keys?|token|secrets?|pass(word|wd)?|credentials?|auth(orization)?|cookie)"
    r"(?![a-z])"
)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])([\w.-]+=)[^&\s]+")


def public_yaml(config: Config) -> str:
    return to_yaml(_without_secrets(config))


def differing_settings(configs: Sequence[Config]) -> dict[str, list[str | None]]:
    """Map each key on which the runs differ to its value in each, or None where a run lacks it."""
    true, shown = [_flat(c) for c in configs], [_flat(_without_secrets(c)) for c in configs]
    defaults = {
        key: value
        for config in configs
        for section in ("stages", "tasks", "retention", "benchmarks")
        for name, entry in getattr(config, section).items()
        for key, value in flatten(asdict(type(entry)()), f"{section}.{name}.")
    }
    rows: dict[str, list[str | None]] = {}
    for key in dict.fromkeys(key for values in true for key in values):
        found = [values[key] for values in true if key in values]
        # A stage or a set of problems that only some runs have is described by what they set.
        usual = found[0] if len(found) == len(true) else defaults.get(key, {})
        if key != "run.dir" and any(value != usual for value in found):
            rows[key] = [_text(values[key]) if key in values else None for values in shown]
    sections = [*asdict(configs[0])]
    return dict(sorted(rows.items(), key=lambda row: sections.index(row[0].partition(".")[0])))


def _flat(config: Config) -> dict[str, Any]:
    return {"stages": [*config.stages]} | dict(flatten(asdict(config)))


def _text(value: Any) -> str:
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _without_secrets(config: Config) -> Config:
    """Hide what looks like a credential, in the settings that no check keeps one out of."""
    config = deepcopy(config)
    config.teacher.url = _hide(config.teacher.url)
    config.template = _hide(config.template)
    sections: list[TaskConfig | Retention | Benchmark] = [config.task, *config.tasks.values()]
    sections += [*config.retention.values(), *config.benchmarks.values()]
    for section in sections:
        section.options = _hide(section.options)
    return config


def _hide(value: Any, *, secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _hide(item, secret=secret or _is_secret(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide(item, secret=secret) for item in value]
    if secret and value and value is not True:
        return HIDDEN
    if isinstance(value, str) and "://" in value:
        return _SECRET_IN_URL.sub(rf"\1{HIDDEN}", value)
    return value


def _is_secret(key: object) -> bool:
    return bool(_SECRET_KEY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()))
