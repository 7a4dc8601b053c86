"""A hostfile in DeepSpeed's form: `name slots=8` on each line."""

import re
from pathlib import Path

from forkwise.errors import UserError

_LINE = re.compile(r"(\w[\w.@-]*)\s+slots\s*=\s*([1-9]\d{0,2})", re.ASCII | re.IGNORECASE)


def read_hosts(path: str) -> dict[str, int]:
    """Read the number of ranks of each host in a hostfile, in the file's order."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"launch.hostfile: cannot read {path} as UTF-8 text: {error}") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (found := _LINE.fullmatch(entry)):
            raise UserError(f"{path}, line {number}: expected 'name slots=N', not {entry[:60]!r}")
        if found[1] in hosts:
            raise UserError(f"{path}, line {number}: {found[1]} is listed twice")
        hosts[found[1]] = int(found[2])
    if not hosts:
        raise UserError(f"launch.hostfile: {path} lists no host")
    return hosts
