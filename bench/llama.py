"""llama.cpp in this process, driven through the batch API of `llama-cpp-python`."""

import ctypes
import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkwise.bench.names import INSTALL_PEER
from forkwise.bench.timing import clock
from forkwise.bench.workload import Call
from forkwise.data.prefixes import common_length
from forkwise.data.trace import Ids
from forkwise.errors import UserError

# llama.cpp's names of the vector instructions that it has kernels for, by PyTorch's names.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma3": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512_f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "neon": "NEON",
    "dot": "DOTPROD",
}
_BATCH = 2048  # tokens in one call


@dataclass(frozen=True)
class Settings:
    flash_attention: bool
    float16_cache: bool
    unified_cache: bool  # else each sequence has a copy of the prompt's keys and values


# Flash attention computes in float16 whatever the cache holds.
SETTINGS = [
    Settings(*kind, unified)
    for kind, unified in product([(False, False), (False, True), (True, True)], [True, False])
]


def check_build() -> None:
    """Refuse a llama.cpp that was compiled without vector instructions that this processor has."""
    built = set(re.findall(r"(\w+) = 1", _api().llama_print_system_info().decode()))
    present = torch.cpu.get_capabilities()
    lacking = [
        name for key, name in _INSTRUCTIONS.items() if present.get(key) and name not in built
    ]
    if lacking:
        raise UserError(
            f"this llama.cpp was built without {', '.join(lacking)}, which the processor has, "
            f"so it would be no fair baseline. {INSTALL_PEER}"
        )


def quantize(source: Path, target: Path) -> None:
    """Write a GGUF file's weights in Q8_0."""
    api = _api()
    settings = api.llama_model_quantize_default_params()
    settings.ftype = api.LLAMA_FTYPE_MOSTLY_Q8_0
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise UserError("llama.cpp could not quantize the model")


def load(weights: Path, resources: ExitStack) -> Any:
    api = _api()
    settings = api.llama_model_default_params()
    settings.n_gpu_layers = 0
    if not (model := api.llama_model_load_from_file(bytes(weights), settings)):
        raise UserError("llama.cpp could not load the model")
    resources.callback(api.llama_model_free, model)
    return model


class Session:
    """A context of llama.cpp, for sequences that add at most `room` tokens each to one prompt."""

    def __init__(
        self, model: Any, settings: Settings, sequences: int, prompt: int, room: int
    ) -> None:
        api = self._api = _api()
        given = api.llama_context_default_params()
        given.n_ctx = prompt * (1 if settings.unified_cache else sequences) + room * sequences
        given.n_seq_max, given.n_batch = sequences, _BATCH
        given.n_threads = given.n_threads_batch = torch.get_num_threads()
        given.flash_attn_type, given.kv_unified = settings.flash_attention, settings.unified_cache
        given.type_k = given.type_v = (
            api.GGML_TYPE_F16 if settings.float16_cache else api.GGML_TYPE_F32
        )
        self._context = api.llama_init_from_model(model, given)
        if not self._context:
            raise UserError(f"llama.cpp could not start with {settings}")
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._memory = api.llama_get_memory(self._context)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._held: Ids = ()  # the start of sequence 0, which a later call need not read again

    def close(self) -> None:
        if self._context:
            self._api.llama_batch_free(self._batch)
            self._api.llama_free(self._context)
            self._context = None

    def clear(self) -> None:
        self._held = ()

    def generate(self, calls: Sequence[Call]) -> tuple[Tensor, list[float]]:
        """Decode equally long calls in step, taking their tokens and sampling nothing.

        What their contexts share is read once. Return the logits before each token of the last
        call, and the time at which each step ended.
        """
        first = calls[0].context
        shared = first[: min(common_length(first[:-1], call.context) for call in calls)]
        kept, self._held = common_length(self._held, shared), shared
        self._api.llama_memory_seq_keep(self._memory, 0)
        for sequence in range(self._api.llama_n_seq_max(self._context)):
            self._api.llama_memory_seq_rm(self._memory, sequence, 0 if sequence else kept, -1)
        if len(calls) == 1:
            shared = shared[:kept]  # its first step reads the rest
        self._read([shared[kept:]], kept, logits=False)
        for sequence in range(1, len(calls)):
            self._api.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)

        rows, steps, position = [], [], len(shared)
        unread = [call.context[position:] for call in calls]
        for tokens in zip(*(call.sampled for call in calls), strict=True):
            self._read(unread, position, logits=True)
            last = self._api.llama_get_logits_ith(self._context, -1)
            rows.append(np.ctypeslib.as_array(last, (self._vocabulary,)).copy())
            steps.append(clock())
            position, unread = position + len(unread[0]), [(token,) for token in tokens]
        return torch.from_numpy(np.stack(rows)), steps

    def _read(self, sequences: Sequence[Ids], position: int, *, logits: bool) -> None:
        tokens = [
            (token, position + index, sequence, logits and index == len(ids) - 1)
            for sequence, ids in enumerate(sequences)
            for index, token in enumerate(ids)
        ]
        batch = self._batch
        for start in range(0, len(tokens), _BATCH):
            for row, values in enumerate(chunk := tokens[start : start + _BATCH]):
                batch.token[row], batch.pos[row], batch.seq_id[row][0], batch.logits[row] = values
                batch.n_seq_id[row] = 1
            batch.n_tokens = len(chunk)
            if status := self._api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")


@cache
def _api() -> Any:
    api = import_module("llama_cpp")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    api.llama_backend_init()
    return api
