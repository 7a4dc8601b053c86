"""The C library of `csrc/`: its structures, and running one of its functions on PyTorch's threads.

It is built at installation wherever there is a C compiler, for x86-64 with AVX2 and for 64-bit ARM.
"""

import ctypes
import platform
from ctypes import Structure, c_char, c_float, c_int64, c_uint, c_void_p
from importlib.util import find_spec

import torch

_LANES = {"avx512": 16, "avx2": 8, "neon": 4}  # float32 numbers in a register
_WORTH_A_THREAD = 2**18  # multiplications
_TORCH = ctypes.CDLL(torch._C.__file__)  # with the libraries that it links


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# These mirror csrc/types.h, which describes their fields.
class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), *_fields(c_int64, "outer inner bfloat16"))


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens spans"),
        *_fields(c_int64, "count slot_stride head_stride"),
    )


class Attention(Structure):
    _fields_ = (*_fields(c_int64, "heads kv_heads head_dim window"), ("scale", c_float))


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "query key value output gate up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        ("attention", Attention),
    )


class Model(Structure):
    _fields_ = (
        *_fields(Matrix, "embedding head"),
        *_fields(c_void_p, "layers norm frequencies"),
        ("depth", c_int64),
        *_fields(c_float, "rope_scale epsilon"),
    )


_TEAM = ("threads", c_int64), ("counters", c_char * 376)


class LinearCall(Structure):
    _fields_ = (*_TEAM, ("matrix", Matrix), *_fields(c_void_p, "x y packed"), ("rows", c_int64))


class AttendCall(Structure):
    _fields_ = (
        *_TEAM,
        ("batch", Batch),
        ("attention", Attention),
        *_fields(c_void_p, "query cache output"),
    )


class ForwardCall(Structure):
    _fields_ = (
        *_TEAM,
        ("batch", Batch),
        *_fields(c_void_p, "model caches ids wanted logits scratch"),
        *_fields(c_int64, "wanted_count scratch_size"),
    )


class Library:
    """The kernels in a shared library, for some instruction sets, of which the best comes first."""

    def __init__(self, path: str, instruction_sets: tuple[str, ...]) -> None:
        self._instruction_sets = instruction_sets
        self._functions = ctypes.CDLL(path)
        # PyTorch's OpenMP threads spin after its work, and would take the cores from any others.
        # GNU's and LLVM's runtimes both have this function, so the compiler needs no OpenMP.
        self._parallel = _TORCH.GOMP_parallel
        self._parallel.argtypes, self._parallel.restype = (c_void_p, c_void_p, c_uint, c_uint), None

    def instruction_set(self, *sizes: int) -> str | None:
        """Choose the best instruction set whose registers divide all of `sizes`."""
        fitting = (s for s in self._instruction_sets if not any(n % _LANES[s] for n in sizes))
        return next(fitting, None)

    def run(self, function: str, call: Structure, multiplications: int) -> None:
        call.threads = min(torch.get_num_threads(), multiplications // _WORTH_A_THREAD + 1)
        self._parallel(getattr(self._functions, function), ctypes.byref(call), call.threads, 0)


def _load() -> Library | None:
    on_x86 = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}
    on_arm = ("neon",) if platform.machine() in ("arm64", "aarch64") else None
    instruction_sets = on_x86.get(torch.backends.cpu.get_cpu_capability(), on_arm)
    built = find_spec("forkwise.models.cpu._native")
    has_threads = hasattr(_TORCH, "GOMP_parallel")
    if built and built.origin and instruction_sets and has_threads:
        return Library(built.origin, instruction_sets)
    return None


native = _load()
