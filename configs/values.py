"""Holding a record of settings to the schema's choices and ranges, with no library."""

import math
from dataclasses import fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

from forkwise.configs.errors import UserError
from forkwise.configs.schema import AUTO


def is_step(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def check_values(section: Any, prefix: str = "") -> None:
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        allowed = get_args(field.type) or (field.type,)
        if is_dataclass(value):
            check_values(value, f"{key}.")
        elif key == "stages":
            for name, stage in value.items():
                check_values(stage, f"{key}.{name}.")
        elif "step" in field.metadata:
            if not (is_step(value) or value == AUTO or value is field.default):
                raise UserError(f"{key} must be {AUTO} or a number of at least 0, not {value}")
        elif get_origin(field.type) is Literal and value not in allowed:
            raise UserError(f"{key} must be one of {', '.join(allowed)}, not {value}")
        elif "range" in field.metadata:
            if type(value) not in (int, *allowed):
                raise UserError(f"{key} cannot be {value!r}")
            low, high = field.metadata["range"]
            if value is not None and (not low <= value <= high or value == math.inf):
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{key} must be {wanted}, not {value}")
