"""The script that `execution.py` starts. It sets its own limits, then runs a program and tests.

It imports little, and nothing of forkwise, because it starts once for every answer.
"""

import ast
import builtins
import gc
import marshal
import os
import resource
import signal
import sys
from collections.abc import Collection
from types import ModuleType

# The hooks' names are not valid identifiers, so that no test can use them by chance.
_HONEST, _ASSERTED = "<honest>", "<asserted>"

_SCALARS = frozenset([bool, bytes, complex, float, int, str, type(None)])
_OPERATORS = frozenset(
    f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "contains", "sub", "rsub", "abs")
)
_TRUSTED_MODULES = sys.stdlib_module_names | {"__main__"}


class _Guard(ast.NodeTransformer):
    """Rewrites tests so that hooks see each call's result, comparison operand and assert."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return _through(_HONEST, node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left = _through(_HONEST, node.left)
        node.comparators = [_through(_HONEST, operand) for operand in node.comparators]
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        node.test = _through(_ASSERTED, node.test)
        return node


def _through(name: str, node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), [node], [])


def _honest(value: object) -> object:
    """End the process if a value, or anything that it holds, could rig a comparison."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if type(item) in _SCALARS or id(item) in seen:
            continue
        seen.add(id(item))
        # The second test is for the standard library's own wildcard, mock.ANY.
        if any(map(_has_own_operators, type(item).__mro__)) or item == object():
            os._exit(1)  # A test that expects an exception would take one for a pass.
        if isinstance(item, Collection):
            pending += gc.get_referents(item)  # Iterating would ask the value what it holds.
    return value


def _has_own_operators(kind: type) -> bool:
    trusted = kind.__module__.partition(".")[0] in _TRUSTED_MODULES
    return not trusted and not _OPERATORS.isdisjoint(vars(kind))


def _passes(program: str, tests: str) -> bool:
    tree = ast.parse(tests)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    cases = [
        node.name
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and not node.args.args
    ]
    guarded = compile(ast.fix_missing_locations(_Guard().visit(tree)), "<tests>", "exec")
    original = dict(vars(builtins))
    asserts = 0

    def asserted(value: object) -> object:
        nonlocal asserts
        asserts += 1
        return value

    module = sys.modules["program"] = ModuleType("program")
    exec(compile(program, "<program>", "exec"), vars(module))
    defined = {name: value for name, value in vars(module).items() if name in used}
    # A program must not choose what `set` or `abs` means to its tests. Yet when the tests use no
    # other name of it, the function under test is named like a built-in, such as `sum`.
    scope = {name: value for name, value in defined.items() if name not in original} or defined
    scope |= {"__name__": "__main__", "__builtins__": original}
    scope |= {_HONEST: _honest, _ASSERTED: asserted}
    exec(guarded, scope)
    for name in cases:
        scope[name]()
    return asserts > 0


def _limit(kind: int, soft: int, hard: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        soft, hard = min(soft, ceiling), min(hard, ceiling)
    resource.setrlimit(kind, (soft, hard))


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as request:
        program, tests, started, passed, (cpu, wall, memory, file_size) = marshal.load(request)
    _limit(resource.RLIMIT_CPU, cpu, cpu + 1)
    _limit(resource.RLIMIT_AS, memory, memory)
    _limit(resource.RLIMIT_FSIZE, file_size, file_size)
    _limit(resource.RLIMIT_CORE, 0, 0)
    signal.alarm(wall + 1)  # for when the parent is killed, and so cannot end this process
    # The program may close its output, or replace a function of `os` to listen in.
    report, write = os.dup(1), os.write
    write(report, started)
    try:
        if _passes(program, tests):
            write(report, passed)
    finally:
        os._exit(0)  # A normal exit would wait for the program's threads.


if __name__ == "__main__":
    main()
