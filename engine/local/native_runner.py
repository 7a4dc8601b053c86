"""The forward passes of a decoding step on a CPU, for the models that the C library runs whole."""

from typing import cast

from torch import Tensor
from transformers import PreTrainedModel

from forkwise.engine.local.kv_cache import CachedSegment, KVCache
from forkwise.engine.local.model_runner import ModelRunner
from forkwise.models.attention.tiles import TokenRange
from forkwise.models.cpu.transformer import NativeTransformer


class NativeRunner(ModelRunner):
    """Runs each pass as one call, with no Python for a layer."""

    max_forward_tokens = 384  # whose activations stay in the processor's caches

    def __init__(self, model: PreTrainedModel, cache: KVCache) -> None:
        super().__init__(model, cache)
        self._transformer: NativeTransformer | None = None

    def release(self) -> None:
        self._transformer = None  # the weights may now change

    def _run(self, ranges: list[TokenRange], ends: list[int]) -> Tensor:
        self._transformer = self._transformer or NativeTransformer(self._model)
        pieces = cast(list[tuple[CachedSegment, int, int]], ranges)
        ids = [token for segment, start, stop in pieces for token in segment.tokens[start:stop]]
        caches = self._cache.float32_layers(*self._transformer.cache_shape)
        return self._transformer.logits(ids, ranges, caches, ends)
