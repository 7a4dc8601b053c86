"""What happens around each step: its seed, its metrics, and checkpoints."""

import math
import time
import warnings
from random import Random
from typing import Any

import torch
from transformers import TrainerCallback

from forkwise.errors import Paused, UserError
from forkwise.rl.checkpoint import StageProgress, latest_checkpoint, read_progress
from forkwise.rl.checkpoint_tensors import load_masters, load_optimizer, save_checkpoint
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import Checkpointing, Log, StageSpec


class MastersCallback(TrainerCallback):
    """Starts DeepSpeed's float32 masters from the stored weights, so that no stage rounds them."""

    def __init__(self, exact: dict[str, torch.Tensor], world: World) -> None:
        self._exact, self._world = exact, world

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        load_masters(self._exact, kwargs["model"], self._world)


class CheckpointCallback(TrainerCallback):
    def __init__(self, spec: StageSpec, world: World, log: Log) -> None:
        self._spec = spec
        self._world = world
        self._log = log
        checkpointing = spec.checkpointing
        self._metrics = read_progress(checkpointing.checkpoints).metrics if checkpointing else []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_save = time.monotonic()
        if self._spec.checkpointing and (
            folder := latest_checkpoint(self._spec.checkpointing.checkpoints)
        ):
            load_optimizer(folder, kwargs["model"], kwargs["optimizer"], self._world)
            kwargs["lr_scheduler"].last_epoch = state.global_step - 1
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                kwargs["lr_scheduler"].step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Seed dropout from the step number, so that a checkpoint needs no random state."""
        seed = self._spec.seed, self._spec.name, state.global_step, self._world.group
        torch.manual_seed(Random(str(seed)).getrandbits(60))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, step = kwargs["logs"], state.global_step
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"stages.{self._spec.name}: the loss is {logs['loss']} at step {step}; "
                "lower its learning_rate"
            )
        kept = {key: float(value) for key, value in logs.items() if key != "epoch"}
        self._metrics.append(kept | self._world.end_step())
        if self._world.rank == 0:
            self._log(step, self._metrics[-1])
        if step < state.max_steps:
            self._save_if_due(kwargs["model"], kwargs["optimizer"])
        elif (checkpointing := self._spec.checkpointing) and checkpointing.keep_last:
            self._save(checkpointing, kwargs["model"], kwargs["optimizer"])

    def _save_if_due(self, model: Any, optimizer: Any) -> None:
        if (checkpointing := self._spec.checkpointing) is None:
            return
        late = time.monotonic() - self._last_save >= 60 * checkpointing.minutes
        asked_to_stop = self._world.rank == 0 and checkpointing.stop.exists()
        due, stop = self._world.gather((late, asked_to_stop))[0]  # the first rank decides
        if due or stop:
            self._save(checkpointing, model, optimizer)
        if stop:
            self._world.gather(None)  # wait until the checkpoint is complete
            raise Paused

    def _save(self, checkpointing: Checkpointing, model: Any, optimizer: Any) -> None:
        progress = StageProgress(checkpointing.data, self._metrics)
        save_checkpoint(checkpointing.checkpoints, progress, model, optimizer, self._world)
        self._last_save = time.monotonic()
