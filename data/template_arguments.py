"""A chat template's arguments, written into the template as its defaults.

Every program that loads the tokenizer then builds the prompts that the model was trained on.
"""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from forkwise.errors import UserError, suggest

TODAY = "today"  # forkwise's own argument: the date that a template's `strftime_now` gives
_DEFAULT_DATE = "2025-01-01"
_RESERVED = {"messages", "add_generation_prompt"}

_HEADING = "{# The arguments that forkwise uses. #}"
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CODE = re.compile(r"\{[{%](.*?)[%}]\}", re.DOTALL)


def set_template_arguments(tokenizer: Any, arguments: Mapping[str, Any]) -> None:
    """Apply `with_arguments` to a tokenizer's chat template, or to its default one of several."""
    if isinstance(templates := tokenizer.chat_template, dict):
        templates["default"] = with_arguments(tokenizer.get_chat_template(), arguments)
    else:
        tokenizer.chat_template = with_arguments(templates or "", arguments) or None


def with_arguments(template: str, arguments: Mapping[str, Any]) -> str:
    """The template with these defaults in place of any earlier ones, and with a fixed date."""
    if template.startswith(_HEADING):
        if not arguments:
            return template
        template = template.partition("\n")[2]
    formats = {match[2] for match in _DATE_FORMAT.finditer(template)}
    known = known_arguments(template)
    for name in arguments:
        if name not in known:
            close = suggest(name, known, otherwise=["the names that the model's card gives"])
            raise UserError(f"template.{name}: the chat template has no such argument. {close}")
    statements = [
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in arguments.items()
        if name != TODAY or not formats
    ]
    if formats:
        today = _date(arguments.get(TODAY, _DEFAULT_DATE))
        dates = _literal({form: today.strftime(form) for form in sorted(formats)})
        statements.append(f"{{% macro strftime_now(f) %}}{{{{ {dates}[f] }}}}{{% endmacro %}}")
    # Chat templates are rendered with `trim_blocks`, which drops this line's end.
    return f"{_HEADING}{''.join(statements)}\n{template}" if statements else template


def known_arguments(template: str) -> set[str]:
    """The names that a template's code mentions, among which are all of its arguments."""
    words = {word for code in _CODE.findall(template) for word in re.findall(r"\w+", code)}
    return (words - _RESERVED) | ({TODAY} if _DATE_FORMAT.search(template) else set())


def _date(value: Any) -> date:
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        raise UserError(f"template.{TODAY} must be a date such as {_DEFAULT_DATE}") from None


def _literal(value: Any) -> str:
    """Write a value as a Jinja literal, which is JSON except for `none`."""
    if isinstance(value, Mapping):
        pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
