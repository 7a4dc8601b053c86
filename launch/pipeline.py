"""A run: train, merge and evaluate each stage in turn, passing over what is already done."""

import shutil
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage, SftStage, Usage
from forkwise.data.checkpoints import Paused, latest, prune, read_progress
from forkwise.data.files import appearing, flush, remove
from forkwise.data.problems import write_rows
from forkwise.data.trace import Tag, Trace
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.folder import load_model
from forkwise.engine.reasoner import Reasoner
from forkwise.engine.settings import Settings, read_settings, write_settings
from forkwise.engine.support import check_prompts, enable_trees
from forkwise.launch.cluster import Cluster
from forkwise.launch.console import progress_bar, quiet_libraries
from forkwise.launch.inputs import Inputs, accept
from forkwise.launch.memory import keep_freed_memory
from forkwise.launch.planning import check_plan, this_device
from forkwise.launch.ranks import check_machine, train_on_ranks
from forkwise.launch.run_folder import RunFolder, merge_name
from forkwise.launch.tracking import Tracker, tracking
from forkwise.merge.stages import Update, merge_stage
from forkwise.report.alarms import Alarms
from forkwise.report.evaluation import evaluate, summarize
from forkwise.rl.job import Job, Resuming
from forkwise.rl.setup import add_tags, new_model, new_tokenizer
from forkwise.rl.sharding import name_accelerator
from forkwise.rl.tokenizing import tokenize
from forkwise.tasks.registry import stored_name
from forkwise.tasks.self_training import sample_traces
from forkwise.tasks.synthesis import Synthesis

_SHOWN = {"sft": {"loss": "loss"}, "grpo": {"accuracy": "right", "spawn_rate": "spawns"}}


def run_pipeline(
    config: Config, inputs: Inputs, folder: RunFolder, cluster: Cluster | None
) -> None:
    quiet_libraries()
    name_accelerator()
    keep_freed_memory()
    check_machine(config, cluster)
    if not folder.begun():
        _write_initial_model(config, inputs, folder)
    check_plan(config, AutoConfig.from_pretrained(folder.initial_model), this_device(config))
    done = folder.finished()
    running = folder.initial_model
    history: list[Update] = []
    with tracking(config, folder) as tracker:
        run = _Run(config, inputs, folder, tracker, cluster)
        for name in config.stages:
            history.append(Update(running, run.model(name)))
            if name not in done:
                run.train(name, running)
            remove(folder.checkpoints(name))
            run.evaluate(name)
            if merge_name(name) not in done:
                run.merge(name, history)
            run.evaluate(merge_name(name))
            running = run.model(merge_name(name))
    with appearing(folder.model) as partial:
        shutil.copytree(running, partial, dirs_exist_ok=True)


def _write_initial_model(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    torch.manual_seed(config.seed)
    problems = [problem for stage in inputs.train.values() for problem in stage]
    if config.model.name is None:
        tokenizer: Any = new_tokenizer(text for p in problems for text in (p.question, p.text))
        model, tasks = new_model(config.model.scratch, tokenizer), {}
    else:
        model, vocabulary = load_model(config.model.name)
        tokenizer, tasks = vocabulary.tokenizer, read_settings(config.model.name).tasks
        add_tags(model, tokenizer)
    enable_trees(model)
    # Now, and not when a later stage comes to them. Drawn training problems are too many.
    from_files = [problem for problem in problems if problem.source]
    check_prompts([*inputs.test, *from_files], model, ModelVocabulary(tokenizer))
    tasks.pop(task := stored_name(config.task.name), None)
    usage = Usage(config.threads, config.latency)
    with appearing(folder.initial_model) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        write_settings(partial, Settings(usage, tasks | {task: config.task.options}))


class _Run:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        folder: RunFolder,
        tracker: Tracker,
        cluster: Cluster | None,
    ) -> None:
        self._cluster = cluster
        self._config = config
        self._inputs = inputs
        self._folder = folder
        self._tracker = tracker

    def model(self, name: str) -> Path:
        return self._folder.stage(name) / "model"

    def train(self, name: str, start: Path) -> None:
        stage, began = self._config.stages[name], self._begin()
        synthesis: Synthesis | None = None
        traces: list[Trace] = []
        if isinstance(stage, SftStage):
            synthesis, traces = self._traces(name, stage, start)
        problems = [] if traces else self._inputs.train[name]
        alarms = Alarms(self._config, name)
        raised: list[str] = []
        resuming = Resuming(
            self._folder.checkpoints(name), self._folder.stop, self._inputs.digest(name)
        )
        prune(resuming.checkpoints)
        past = read_progress(resuming.checkpoints).metrics
        with progress_bar(name) as update, appearing(self.model(name)) as partial:

            def log(step: int, metrics: dict[str, float]) -> None:
                new = dict(alarms.observe(metrics)) if isinstance(stage, GrpoStage) else {}
                self._tracker.log_step(name, step, metrics, new, again=step <= len(past))
                raised.extend(new)
                shown = _SHOWN[stage.kind].items()
                note = " ".join(f"{label} {metrics[key]:.3f}" for key, label in shown)
                update(step, stage.steps, note if step > len(past) else "")

            for step, metrics in enumerate(past, 1):
                log(step, metrics)
            job = Job(self._config, name, problems, start, partial, traces, resuming)
            held = train_on_ranks(job, log, self._cluster)
        details = {"traces": synthesis.counts()} if synthesis else {"alarms": raised}
        self._record(name, stage.kind, began, sharding=asdict(held), data=resuming.data, **details)

    def _traces(self, name: str, stage: SftStage, start: Path) -> tuple[Synthesis, list[Trace]]:
        if stage.traces != "self":
            # A teacher's are read back from their file, once the stage has a checkpoint.
            read_back = Synthesis(self._inputs.train[name], 0, Counter())
            written = self._inputs.syntheses.get(name, read_back)
            synthesis, traces = tokenize(written, start, self._config.threads)
            if synthesis.dropped != written.dropped:
                accept(name, synthesis)
            return synthesis, traces
        with progress_bar(f"{name} samples") as update:
            synthesis, sampled = sample_traces(
                self._reasoner(start),
                self._inputs.task,
                self._inputs.train[name],
                stage,
                batch_size=self._config.eval.batch_size,
                progress=update,
            )
        if not latest(checkpoints := self._folder.checkpoints(name)):
            self._folder.write_traces(name, accept(name, synthesis))
            flush(self._folder.trace_file(name))
        elif [p.text for p in synthesis.traces] != self._folder.trace_texts(name):
            raise UserError(
                f"stages.{name}: the model's samples are not those of the checkpoint, as other "
                f"engine settings or hardware can cause. Go back to those, or delete {checkpoints}"
            )
        return synthesis, sampled

    def merge(self, stage: str, history: list[Update]) -> None:
        name, began = merge_name(stage), self._begin()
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
        flush(*self.model(name).rglob("*"))
        self._record(name, "merge", began, merge=asdict(report))

    def evaluate(self, name: str) -> None:
        finished = self._folder.finished()
        if finished[name]["eval"] is not None:
            return
        self._begin()
        with progress_bar(f"eval {name}") as update:
            rows = evaluate(
                self._reasoner(self.model(name)),
                self._inputs.task,
                self._inputs.test,
                batch_size=self._config.eval.batch_size,
                progress=update,
            )
        write_rows(self._folder.stage(name) / "rollouts.jsonl", rows)
        flush(self._folder.stage(name) / "rollouts.jsonl")
        result = summarize(rows)
        self._tracker.log_evaluation(name, list(finished).index(name), result)
        self._folder.record(name, eval=result)

    def _begin(self) -> float:
        """The time at which a piece of work starts, unless the run was asked to stop."""
        if self._folder.stop.exists():
            raise Paused
        return time.monotonic()

    def _reasoner(self, model: Path) -> Reasoner:
        settings = [f"engine.{key}={value}" for key, value in asdict(self._config.engine).items()]
        return Reasoner(model, *settings, seed=self._config.seed)

    def _record(self, name: str, kind: str, began: float, **details: Any) -> None:
        model = self.model(name).relative_to(self._folder.root).as_posix()
        if kind != "merge":
            flush(self._folder.metrics)
        seconds = round(time.monotonic() - began, 1)
        self._folder.record(name, kind=kind, model=model, eval=None, seconds=seconds, **details)
