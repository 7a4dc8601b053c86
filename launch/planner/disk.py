"""Estimating the disk space that a run's weights take, at each moment of the run.

Traces, their tokens and rollouts are left out, as is the base model in the Hub's cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forkwise.configs.schema import AUTO, Config
from forkwise.launch.planner.merge import stored_moment_bytes
from forkwise.launch.planner.sizes import FLOAT32, ModelSizes
from forkwise.launch.run_folder.folder import merge_name, with_merges
from forkwise.launch.run_folder.history import is_corrected, keeps_checkpoint, surplus_models

KINDS = ("initial", "stages", "moments", "checkpoints", "vllm_weights", "final", "export")


@dataclass(frozen=True)
class Stored:
    kind: str  # one of KINDS
    place: str  # a folder, relative to the run's
    size: int  # in bytes


def disk_bytes(config: Config, sizes: ModelSizes, base_dtype_bytes: int) -> dict[str, int]:
    """Return the bytes of each kind at the moment when the run takes most, and their `total`."""
    peak = max(moments(config, sizes, base_dtype_bytes), key=total_bytes)
    return bytes_by_kind(peak) | {"total": total_bytes(peak)}


def bytes_by_kind(stored: Sequence[Stored]) -> dict[str, int]:
    return {kind: total_bytes([item for item in stored if item.kind == kind]) for kind in KINDS}


def total_bytes(stored: Sequence[Stored]) -> int:
    return sum(item.size for item in stored)


def moments(
    config: Config, sizes: ModelSizes, base_dtype_bytes: int, done: int = 0
) -> Iterator[list[Stored]]:
    """Yield what is on disk at each high point, once `done` stages and merges have finished."""
    names, model = with_merges(config.stages), FLOAT32 * sizes.elements()
    for count, name in enumerate(names[done:], done):
        held = at_rest(config, sizes, base_dtype_bytes, count)
        result = Stored("stages", f"stages/{name}", model)
        if name not in config.stages:
            yield [
                *held,
                *[result] * _merge_copies(config, names[count - 1]),
                *_stored_moments(config, f"stages/{name}", sizes),
            ]
            continue
        saves = config.stages[name].steps - (not keeps_checkpoint(config, name))
        checkpoints = [checkpoint(config, name, sizes)] * min(saves, 2)
        # A new best model stands beside the checkpoint's best and the one before it.
        best = _best_model(config, name, sizes)
        yield [*held, *checkpoints, *best * 2, *_vllm_weights(config, name, sizes)]
        yield [*held, *checkpoints[:1], *best * 3, *_vllm_weights(config, name, sizes)]
        yield [*held, *checkpoints[:1], *best, result]
    held = at_rest(config, sizes, base_dtype_bytes, len(names))
    width = {"auto": base_dtype_bytes, "float32": FLOAT32}.get(config.export.dtype, 2)
    exported = 2 if config.export.gguf else int(config.export.repo is not None)
    export = Stored("export", "export", exported * width * sizes.elements())
    yield [*held, Stored("final", "model", model), *_stored_moments(config, "model", sizes), export]


def at_rest(config: Config, sizes: ModelSizes, base_dtype_bytes: int, done: int) -> list[Stored]:
    """List the weights on disk between two steps, once `done` stages and merges have finished."""
    finished = with_merges(config.stages)[:done]
    shared = {merge_name(name): name for name in config.stages if not _merge_copies(config, name)}
    present = {*finished} - {*surplus_models(config, finished)}
    kept, merges = {shared.get(name, name) for name in present}, sorted(present - {*config.stages})
    resumable = [name for name in finished if keeps_checkpoint(config, name)]
    model = FLOAT32 * sizes.elements()
    return [
        Stored("initial", "initial", base_dtype_bytes * sizes.elements()),
        *(Stored("stages", f"stages/{name}", model) for name in sorted(kept)),
        *(item for name in merges for item in _stored_moments(config, f"stages/{name}", sizes)),
        *(checkpoint(config, name, sizes) for name in resumable),
        *(best for name in resumable for best in _best_model(config, name, sizes)),
    ]


def checkpoint(config: Config, stage: str, sizes: ModelSizes) -> Stored:
    """Size one checkpoint: each trained weight with Adam's two moments, or with Muon's one."""
    trained = sum(sizes.adapter(config.lora.rank)) if config.lora.rank else sizes.elements()
    one_moment = sizes.matrix_elements() if config.stages[stage].optimizer == "muon" else 0
    size = FLOAT32 * (3 * trained - one_moment)
    return Stored("checkpoints", f"stages/{stage}/checkpoints", size)


def _best_model(config: Config, stage: str, sizes: ModelSizes) -> list[Stored]:
    best = Stored("checkpoints", f"stages/{stage}/checkpoints", FLOAT32 * sizes.elements())
    return [best] * config.stages[stage].keep_best


def _merge_copies(config: Config, stage: str) -> int:
    """Count the models that a merge writes. With nothing to change, it links to its stage's."""
    step, searches = config.step_of(stage), bool(config.retention or len(config.all_tasks()) > 1)
    is_scaled = searches if step == AUTO else step != 1
    may_back_off = is_corrected(config, stage) and config.merge.method == "gcwm-activations"
    # The method's result, and beside it that at the step, or with less of its correction.
    return is_corrected(config, stage) + (is_scaled or may_back_off)


def _stored_moments(config: Config, place: str, sizes: ModelSizes) -> list[Stored]:
    stored = Stored("moments", place, stored_moment_bytes(sizes))
    return [stored] * (config.merge.method == "gcwm-activations")


def _vllm_weights(config: Config, stage: str, sizes: ModelSizes) -> list[Stored]:
    by_folder = config.vllm.mode == "server" and config.vllm.weights != "nccl"  # `auto` may be
    if not (by_folder and config.stages[stage].episodes_at_once(config.eval, config.launch.ranks)):
        return []
    width = FLOAT32 if config.engine.dtype == "float32" else 2
    return [Stored("vllm_weights", f"stages/{stage}", width * sizes.elements())]
