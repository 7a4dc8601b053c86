"""Triton with no GPU: its interpreter runs kernels on CPU tensors, and its compiler builds them."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest

triton = pytest.importorskip("triton", reason="Triton exists for Linux only")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import JITFunction, interpreter  # noqa: E402

# The bytes that one program may use, by compute capability. 89 is a 24 GB card.
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}


@contextmanager
def interpreted():
    """Act as TRITON_INTERPRET=1 does, which would have to be set before anything imports Triton."""
    twin = cache(interpreter.InterpretedFunction)
    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            # Doing that again for each launch would take most of the time.
            patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
            patch.object(JITFunction, "run", lambda self, *a, **k: twin(self.fn).run(*a, **k)),
            patch.object(JITFunction, "__call__", lambda self, *a, **k: twin(self.fn)(*a, **k)),
        ):
            yield
    finally:
        language.restore()


def target(capability):
    return GPUTarget("cuda", capability, 32)


@contextmanager
def compiled_for(capability):
    """Have each launch compile its kernel as it would on that GPU, and add it to a list."""
    kernels, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: target(capability),
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels
