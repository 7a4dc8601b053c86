"""A run: train, merge and evaluate each stage in turn, passing over what is already done."""

import logging
import shutil
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from forkwise.configs.schema import Config
from forkwise.data.problems import write_rows
from forkwise.data.trace import Tag
from forkwise.engine.folder import Settings, load_model, read_settings, write_settings
from forkwise.engine.reasoner import Reasoner
from forkwise.engine.support import enable_trees
from forkwise.launch.console import progress_bar, quiet_libraries
from forkwise.launch.inputs import Inputs
from forkwise.launch.ranks import check_devices, train_on_ranks
from forkwise.launch.run_folder import RunFolder, appearing
from forkwise.launch.tracking import Tracker, tracking
from forkwise.merge.stages import Update, merge_stage
from forkwise.report.evaluation import evaluate, summarize
from forkwise.rl.job import Job
from forkwise.rl.setup import add_tags, new_model, new_tokenizer
from forkwise.rl.sharding import name_accelerator

_log = logging.getLogger(__name__)

_SHOWN = {"sft": {"loss": "loss"}, "grpo": {"accuracy": "right", "spawn_rate": "spawns"}}
_COLLAPSE_STEPS = 20


def run_pipeline(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    quiet_libraries()
    name_accelerator()
    check_devices(config.launch.ranks)
    done = {stage["name"] for stage in folder.finished()}
    if not done:
        _write_initial_model(config, inputs, folder)
    running = folder.initial_model
    history: list[Update] = []
    with tracking(config, folder) as tracker:
        run = _Run(config, inputs, folder, tracker)
        for name in config.stages:
            history.append(Update(running, run.model(name)))
            if name not in done:
                run.train(name, running)
            if _merge_name(name) not in done:
                run.merge(name, history)
            running = run.model(_merge_name(name))
    with appearing(folder.model) as partial:
        shutil.copytree(running, partial, dirs_exist_ok=True)


def _merge_name(stage: str) -> str:
    return f"{stage}-merged"


def _write_initial_model(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    torch.manual_seed(config.seed)
    tasks = {config.task.name: config.task.options}
    if config.model.name is None:
        problems = [problem for stage in inputs.train.values() for problem in stage]
        tokenizer: Any = new_tokenizer(text for p in problems for text in (p.question, p.text))
        model = new_model(config.model.scratch, tokenizer)
    else:
        model, vocabulary = load_model(config.model.name)
        tokenizer = vocabulary.tokenizer
        add_tags(model, tokenizer)
        tasks = read_settings(config.model.name).tasks | tasks
    enable_trees(model)
    with appearing(folder.initial_model) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        write_settings(partial, Settings(config.threads, tasks))


class _Run:
    def __init__(self, config: Config, inputs: Inputs, folder: RunFolder, tracker: Tracker) -> None:
        self._config = config
        self._inputs = inputs
        self._folder = folder
        self._tracker = tracker

    def model(self, name: str) -> Path:
        return self._folder.stage(name) / "model"

    def train(self, name: str, start: Path) -> None:
        stage, began = self._config.stages[name], time.monotonic()
        spawn_rates: deque[float] = deque(maxlen=_COLLAPSE_STEPS)
        with progress_bar(name) as update, appearing(self.model(name)) as partial:

            def log(step: int, metrics: dict[str, float]) -> None:
                self._tracker.log_step(name, step, metrics)
                if "spawn_rate" in metrics:
                    spawn_rates.append(metrics["spawn_rate"])
                shown = _SHOWN[stage.kind].items()
                note = " ".join(f"{label} {metrics[key]:.3f}" for key, label in shown)
                update(step, stage.steps, note)

            job = Job(self._config, name, self._inputs.train[name], start, partial)
            held = train_on_ranks(job, log)
        if len(spawn_rates) == _COLLAPSE_STEPS and not 0.02 < (rate := fmean(spawn_rates)) < 0.98:
            _log.warning(
                "%s: the spawn rate collapsed to %.0f%%; a larger kl keeps that choice exploring.",
                name,
                100 * rate,
            )
        self._finish(name, stage.kind, began, {"sharding": asdict(held)})

    def merge(self, stage: str, history: list[Update]) -> None:
        name, began = _merge_name(stage), time.monotonic()
        shutil.rmtree(self._folder.stage(name), ignore_errors=True)
        self._folder.stage(name).mkdir()
        with progress_bar(name) as update:
            report = merge_stage(
                history,
                self.model(name),
                step=self._config.stages[stage].merge_step,
                max_correction=self._config.merge.max_correction,
                whole_tokens=[tag.value for tag in Tag],
                progress=update,
            )
        self._finish(name, "merge", began, {"merge": asdict(report)})

    def _finish(self, name: str, kind: str, began: float, details: Mapping[str, Any]) -> None:
        seconds = round(time.monotonic() - began, 1)
        with progress_bar(f"eval {name}") as update:
            rows = evaluate(
                Reasoner(self.model(name)),
                self._inputs.task,
                self._inputs.test,
                batch_size=self._config.eval.batch_size,
                progress=update,
            )
        write_rows(self._folder.stage(name) / "rollouts.jsonl", rows)
        result = summarize(rows)
        self._tracker.log_evaluation(name, len(self._folder.finished()), result)
        model = self.model(name).relative_to(self._folder.root).as_posix()
        entry = {"name": name, "kind": kind, "model": model, "eval": result, "seconds": seconds}
        self._folder.finish({**entry, **details})
