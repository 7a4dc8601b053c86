"""What happens around each step: its seed, its metrics, validation and checkpoints."""

import math
import time
import warnings
from contextlib import nullcontext
from random import Random
from typing import Any

import torch
from transformers import DefaultFlowCallback, TrainerCallback

from forkwise.errors import Paused, UserError
from forkwise.rl.checkpoint import (
    StageProgress,
    best_output,
    best_step,
    damaged,
    has_tensors,
    latest_checkpoint,
    prune_checkpoints,
    read_progress,
)
from forkwise.rl.checkpoint_tensors import load_masters, load_optimizer, save_checkpoint
from forkwise.rl.policy import Policy
from forkwise.rl.spec import Checkpointing, Log
from forkwise.rl.validation import Validation
from forkwise.storage.files import copy_files


class PolicyCallback(TrainerCallback):
    """Makes a policy's training exact and repeatable."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start DeepSpeed's float32 masters from the stored weights, which no stage rounds."""
        if exact := self._policy.exact_weights:
            load_masters(exact, kwargs["model"], self._policy.world)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Seed dropout from the step number, so that a checkpoint needs no random state."""
        spec = self._policy.spec
        seed = spec.seed, spec.name, state.global_step, self._policy.world.group
        torch.manual_seed(Random(str(seed)).getrandbits(60))


class EpochCallback(TrainerCallback):
    """Counts epochs over the data. To the training loop, all steps are a single one."""

    def __init__(self, rows: int, rows_per_step: int) -> None:
        self._rows, self._rows_per_step = rows, rows_per_step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Log, evaluate and save at an epoch's end, where the strategy is `epoch`."""
        seen = state.global_step * self._rows_per_step
        state.epoch = seen / self._rows
        # After the last step, the loop ends an epoch itself.
        if seen % self._rows < self._rows_per_step and state.global_step < state.max_steps:
            DefaultFlowCallback().on_epoch_end(args, state, control)


class StageCallback(TrainerCallback):
    """Logs, validates and checkpoints a stage of a run."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self._policy, self._spec, self._world = policy, policy.spec, policy.world
        self._log = log
        checkpointing = self._spec.checkpointing
        self._metrics = read_progress(checkpointing.checkpoints).metrics if checkpointing else []
        self._validation = Validation(policy) if self._spec.stage.eval_every else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_save = time.monotonic()
        if self._spec.samples and self._world.rank == 0:
            self._spec.samples.rewind(state.global_step)
        if self._spec.checkpointing and (
            folder := latest_checkpoint(self._spec.checkpointing.checkpoints)
        ):
            if has_tensors(folder):
                load_optimizer(folder, kwargs["model"], kwargs["optimizer"], self._world)
            kwargs["lr_scheduler"].last_epoch = state.global_step - 1
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                kwargs["lr_scheduler"].step()
        elif (scores := self._validate(0)) and self._world.rank == 0:
            self._log(0, scores)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, step, stage = kwargs["logs"], state.global_step, self._spec.stage
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"stages.{self._spec.name}: the loss is {logs['loss']} at step {step}; "
                "lower its learning_rate"
            )
        kept = {key: float(value) for key, value in logs.items() if key != "epoch"}
        self._metrics.append(kept | self._world.end_step() | self._validate(step))
        if self._world.rank == 0:
            self._log(step, self._metrics[-1])
        if (checkpointing := self._spec.checkpointing) is None:
            return
        if stage.keep_best and best_step(self._metrics) == step:
            self._save_best(checkpointing, step)
        if step < state.max_steps:
            self._save_if_due(checkpointing, kwargs["model"], kwargs["optimizer"])
        elif checkpointing.keep_last:
            self._save(checkpointing, kwargs["model"], kwargs["optimizer"])

    def save_result(self) -> None:
        """Write the stage's model, which is its last or else its best. This is a collective."""
        spec = self._spec
        if not (spec.stage.keep_best and spec.checkpointing):
            self._policy.save(spec.out)
        elif self._world.rank == 0:
            best = best_output(spec.checkpointing.checkpoints, best_step(self._metrics))
            if changed := best.changed() or ([] if best.written() else [best.path]):
                raise damaged(
                    spec.checkpointing.checkpoints, f"{changed[0]} is missing or has changed"
                )
            spec.out.mkdir(parents=True, exist_ok=True)
            copy_files(best.path, best.written(), spec.out)

    def _validate(self, step: int) -> dict[str, float]:
        """Score the validation problems if that is due, as it is after the last step."""
        stage = self._spec.stage
        if self._validation is None or (step % stage.eval_every and step < stage.steps):
            return {}
        scores, rollouts = self._validation.score()
        if self._spec.samples and self._world.rank == 0:
            self._spec.samples.add("validation", step, ([rollout] for rollout in rollouts))
        return scores

    def _save_best(self, checkpointing: Checkpointing, step: int) -> None:
        output = best_output(checkpointing.checkpoints, step)
        with output.folder() if self._world.rank == 0 else nullcontext() as draft:
            self._policy.save(draft)
        if self._world.rank == 0:
            prune_checkpoints(checkpointing.checkpoints, best=step)

    def _save_if_due(self, checkpointing: Checkpointing, model: Any, optimizer: Any) -> None:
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
