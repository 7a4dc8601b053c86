"""The moments of earlier stages, which a merged model's folder holds under `moments/`.

They are the mean over those stages, so their size does not grow with their number.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.activations.moments import Moment
from forkwise.models.files import MOMENTS
from forkwise.storage.files import read_versioned, versioned_json

_INDEX, _TOKENS = "index.json", "tokens"


@dataclass(frozen=True)
class StageMemory:
    folder: Path
    stages: int  # how many it is the mean of

    def moment(self, depth: int, key: str, like: Moment) -> Moment:
        """Read the moment of a matrix's inputs, which must have the blocks of `like`."""
        stored, found = self._read(str(depth)), []
        for index, block in enumerate(like):
            upper, packed = _upper(block), stored.get(f"{key}/{index}")
            if packed is None or packed.shape != (int(upper.sum()),):
                raise self._damaged(f"it has no moment of the right size for {key}")
            full = torch.zeros_like(block).masked_scatter_(upper, packed.to(block))
            found.append(full + full.triu(1).T)
        return found

    def frequencies(self, rows: int) -> Tensor:
        """Read how often each token was read and predicted. Those added since then never were."""
        stored = self._read(_TOKENS).get(_TOKENS)
        if stored is None or stored.ndim != 2 or len(stored) != 2:
            raise self._damaged("it has no frequencies of tokens")
        return torch.nn.functional.pad(stored.float(), (0, rows - stored.shape[1]))

    def mean_with(self, earlier: Tensor, latest: Tensor) -> Tensor:
        return torch.lerp(earlier, latest, 1 / (self.stages + 1))

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            tensors = load_file(self.folder / f"{name}.safetensors")
        except (OSError, SafetensorError) as error:
            raise self._damaged(str(error)) from error
        if not all(end.isfinite() for tensor in tensors.values() for end in tensor.aminmax()):
            raise self._damaged(f"{name}.safetensors holds NaN or infinity")
        return tensors

    def _damaged(self, reason: str) -> UserError:
        return _damaged(self.folder, reason)


def open_memory(model: Path) -> StageMemory | None:
    """Open the moments that a model's folder holds, if it has any."""
    if not (folder := model / MOMENTS).is_dir():
        return None
    if not (folder / _INDEX).is_file():
        raise _damaged(folder, f"{_INDEX} is missing")
    with read_versioned(folder / _INDEX, lambda error: _damaged(folder, repr(error))) as index:
        if type(stages := index["stages"]) is not int or stages < 1:
            raise ValueError(f"stages is {stages}")
        return StageMemory(folder, stages)


def write_moments(model: Path, depth: int, moments: Mapping[str, Moment]) -> None:
    """Store the upper triangles of one block's moments."""
    packed = {
        f"{key}/{index}": block[_upper(block)].cpu()
        for key, moment in moments.items()
        for index, block in enumerate(moment)
    }
    _write(model, str(depth), packed)


def write_index(model: Path, frequencies: Tensor, stages: int) -> None:
    _write(model, _TOKENS, {_TOKENS: frequencies})
    (model / MOMENTS / _INDEX).write_text(versioned_json({"stages": stages}) + "\n")


def _write(model: Path, name: str, tensors: dict[str, Tensor]) -> None:
    (model / MOMENTS).mkdir(exist_ok=True)
    (model / MOMENTS / f"{name}.safetensors").write_bytes(save(tensors))


def _upper(block: Tensor) -> Tensor:
    return torch.ones_like(block, dtype=torch.bool).triu_()


def _damaged(folder: Path, reason: str) -> UserError:
    return UserError(
        f"{folder} is damaged, or is another model's: {reason}. Put it back from a copy, or move "
        "it away to merge without protecting the earlier stages."
    )
