"""Merging a stage into the running model block by block, each on what the merged ones feed it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from pathlib import Path

import torch
from torch import Tensor

from forkwise.data.trace import Trace
from forkwise.errors import UserError
from forkwise.merge.activations.batches import Batch, token_frequencies, weighted_batches
from forkwise.merge.activations.layerwise import LayerwiseModel, Stream
from forkwise.merge.activations.memory import StageMemory, write_index, write_moments
from forkwise.merge.activations.moments import Moment, accumulate, gate, gated_sum
from forkwise.merge.activations.solve import Effect, Solver, embedding_shares, head_ratios
from forkwise.merge.conflicts import Conflict
from forkwise.merge.io.checkpoint import Checkpoint
from forkwise.merge.io.roles import Role
from forkwise.merge.io.sources import Update
from forkwise.models.load import load_model_config

_HEAD_ROWS = 4096  # that are solved at once

_Tensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class FitPlan:
    """A stage's update, and the tokens and moments of the two sides that its merge weighs."""

    update: Update  # between two folders with the same vocabulary
    traces: Sequence[Trace]  # the stage's
    general: Sequence[Trace]  # the running model's own samples; none if it began at random
    memory: StageMemory | None
    strength: float
    whole_rows: Collection[int]  # the tokens whose rows keep their whole update
    device: torch.device


def why_unsupported(checkpoint: Checkpoint) -> str | None:
    """Say why a checkpoint cannot be run block by block, if it cannot."""
    try:
        load_model_config(checkpoint.folders[0])
    except UserError as error:
        return str(error)
    lacking = (key for key in checkpoint.architecture.roles if not checkpoint.find(key))
    key = next(lacking, None)
    return key and f"{key} is stored in another form, as in a mixture of experts"


class Fit:
    """One merge. It stores the moments of all stages so far in the folder `out` as it goes."""

    def __init__(self, plan: FitPlan, out: Path) -> None:
        self._effects: dict[str, tuple[float, Effect]] = {}  # with each matrix's conflict
        self._plan, self._out, self._old, self._new = plan, out, plan.update.start, plan.update.end
        self._model = LayerwiseModel(self._new.folders[-1], plan.device)
        self._batches = weighted_batches(plan.traces, plan.device)
        self._general = weighted_batches(plan.general, plan.device)
        rows = self._new.architecture.token_rows
        self._frequencies = token_frequencies(self._batches, rows)
        # Of each protected source: the model's own samples, and the earlier stages.
        self._sources = [token_frequencies(self._general, rows)] if self._general else []
        remembered, stages = self._frequencies, 1
        if memory := plan.memory:
            self._sources.append(earlier := memory.frequencies(rows))
            remembered, stages = memory.mean_with(earlier, remembered), memory.stages + 1
        write_index(out, remembered, stages)

    def remember_only(self) -> None:
        """Store the stage's moments, for a model that has nothing to protect yet."""
        stream = self._stream(self._new, self._batches)
        for depth in range(len(self._model.blocks) + 1):
            self._load_block(stream, self._new)
            leaders = [group[0] for group in self._model.groups(stream)]
            write_moments(self._out, depth, self._measure(stream, leaders))

    def tensors(self, progress: Callable[[int, int], None] | None = None) -> _Tensors:
        """Yield every tensor of the merged model under its stored name, in float32."""
        left = dict(self._new.entries)
        for key, tensor in self._fitted(progress):
            for name in self._names(key):
                if entry := left.pop(name, None):
                    yield entry.name, tensor.to("cpu", copy=True)
        for key, entry in left.items():
            yield (
                entry.name,
                entry.load() if entry.role is Role.EXTRA else self._new.read(key).float(),
            )

    def conflicts(self, share: float = 1.0) -> list[Conflict]:
        """Report on each matrix, for a model that has this share of every correction."""
        rows = []
        for key, (level, effect) in self._effects.items():
            names = self._new.entry(key).name, self._plan.update.name
            update, weight, correction = effect.squares.sqrt().tolist()
            sizes = update, weight, share * correction
            kept, removed = effect.kept(share), effect.removed(share)
            rows.append(Conflict(*names, level, gate(level), *sizes, kept, removed))
        return rows

    def _names(self, key: str) -> Sequence[str]:
        tied = self._new.architecture.tied
        return tied if key in tied else [key]

    def _fitted(self, progress: Callable[[int, int], None] | None) -> _Tensors:
        model = self._model
        stage, merged = (self._stream(self._new, self._batches) for _ in range(2))
        general = self._stream(self._old, self._general) if self._general else None
        if not self._new.architecture.tied:  # a tied table is merged last, as the LM head
            yield model.embedding, self._merge_embedding(merged)
        self._restore_norms(merged, model.outer)
        yield from ((key, merged.weights[key]) for key in model.outer)
        for depth, keys in enumerate([*model.blocks, []]):
            self._load_block(stage, self._new)
            merged.weights |= {key: stage.weights[key] for key in keys}
            self._restore_norms(merged, keys)
            groups, remembered = model.groups(stage), dict[str, Moment]()
            on_general = {}
            if general:
                self._load_block(general, self._old)
                on_general = self._measure(general, [group[0] for group in groups])
            for group in groups:
                leader = group[0]
                own, drift = self._moments(stage, merged, leader)
                sources = [on_general.pop(leader)] if general else []
                remembered[leader] = own
                if memory := self._plan.memory:
                    sources.append(memory.moment(depth, leader, own))
                    remembered[leader] = [*map(memory.mean_with, sources[-1], own)]
                if not all(block.isfinite().all() for block in chain(own, drift, *sources)):
                    raise UserError(f"The inputs of {leader} in {self._new.name} overflow float32.")
                level, weights, protected = gated_sum(own, sources)
                solver = Solver(own, drift, protected, self._plan.strength * gate(level))
                for key in group:
                    merged.weights[key], effect = (
                        self._merge_head(key, solver, weights)
                        if key == model.head
                        else self._merge_matrix(key, solver, merged)
                    )
                    self._effects[key] = level, effect
                del solver, own, drift, protected, sources
            write_moments(self._out, depth, remembered)
            del remembered
            yield from ((key, merged.weights[key]) for key in keys or [model.head])
            if keys:
                model.advance(stage)
                model.advance(merged)
            if progress:
                progress(depth + 1, len(model.blocks) + 1)

    def _read(self, checkpoint: Checkpoint, key: str) -> Tensor:
        return checkpoint.read(key).to(self._plan.device, torch.float32)

    def _stream(self, checkpoint: Checkpoint, batches: Sequence[Batch]) -> Stream:
        tokens = torch.cat([batch.packed.ids for batch in batches]).unique()
        weights = {key: self._read(checkpoint, key) for key in self._model.outer}
        rows = checkpoint.read(self._model.embedding)[tokens.cpu()]
        weights[self._model.embedding] = rows.to(self._plan.device, torch.float32)
        return Stream(batches, tokens, weights)

    def _load_block(self, stream: Stream, checkpoint: Checkpoint) -> None:
        keys = [*self._model.blocks, []][stream.depth]
        stream.weights |= {key: self._read(checkpoint, key) for key in keys}

    def _restore_norms(self, merged: Stream, keys: Sequence[str]) -> None:
        """Give the norms their running values. The matrices after them make up for that."""
        for key in self._model.norms.intersection(keys):
            merged.weights[key] = self._read(self._old, key)

    def _measure(self, stream: Stream, keys: Collection[str]) -> dict[str, Moment]:
        """Advance a stream by one block, and return the moments of these layers' inputs."""
        moments: dict[str, Moment] = defaultdict(list)

        def watch(key: str, inputs: Tensor, batch: Batch) -> None:
            if key in keys:
                accumulate(moments[key], inputs, inputs, self._weights(key, batch))

        self._model.advance(stream, watch)
        return moments

    def _moments(self, stage: Stream, merged: Stream, key: str) -> tuple[Moment, Moment]:
        """Measure a layer's merged inputs `Z` against the stage's `X`: `Z'Z` and `(X - Z)'Z`."""
        own: Moment = []
        drift: Moment = []
        for index, batch in enumerate(self._batches):
            wanted, fed = (self._model.inputs(stream, index, key) for stream in (stage, merged))
            accumulate(own, fed, fed, self._weights(key, batch))
            accumulate(drift, wanted - fed, fed, self._weights(key, batch))
        return own, drift

    def _weights(self, key: str, batch: Batch) -> Tensor:
        return batch.head_weights if key == self._model.head else batch.weights

    def _merge_matrix(self, key: str, solver: Solver, merged: Stream) -> tuple[Tensor, Effect]:
        old, new = self._read(self._old, key), merged.weights[key]
        if transposed := self._new.entry(key).role is Role.TRANSPOSED:
            old, new = old.T, new.T
        result = solver.merge(old, new)
        return (result.T.contiguous() if transposed else result), solver.effect(old, new, result)

    def _merge_embedding(self, merged: Stream) -> Tensor:
        """Give each token's row a share of its update, and feed the result to the merged layers."""
        key, device = self._model.embedding, self._plan.device
        frequencies = self._frequencies[0], torch.stack(self._sources)[:, 0].sum(0)
        shares = embedding_shares(*frequencies, self._plan.strength)
        shares[list(self._plan.whole_rows)] = 1
        table, after = self._old.read(key).to(torch.float32, copy=True), self._new.read(key)
        for rows in _chunks(len(table)):
            table[rows].lerp_(after[rows].float(), shares[rows, None])
        merged.weights[key] = table[merged.tokens.cpu()].to(device)
        return table

    def _merge_head(self, key: str, solver: Solver, weights: list[float]) -> tuple[Tensor, Effect]:
        device, before, after = self._plan.device, self._old.read(key), self._new.read(key)
        predicted = torch.tensor(weights) @ torch.stack(self._sources)[:, 1]
        ratios = head_ratios(self._frequencies[1], predicted).to(device)
        is_whole = torch.zeros(len(after), dtype=torch.bool, device=device)
        is_whole[list(self._plan.whole_rows)] = True
        table, effects = torch.empty(after.shape), []
        for rows in _chunks(len(table)):
            old, new = (each[rows].to(device, torch.float32) for each in (before, after))
            result = torch.where(is_whole[rows, None], new, solver.merge(old, new, ratios[rows]))
            effects.append(solver.effect(old, new, result))
            table[rows] = result
        return table, reduce(add, effects)


def _chunks(rows: int) -> list[slice]:
    return [slice(start, start + _HEAD_ROWS) for start in range(0, rows, _HEAD_ROWS)]
