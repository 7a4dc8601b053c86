"""A self-training stage's samples, which are stored so that a resume does not draw them again."""

import json
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from forkwise.configs.schema import SftStage
from forkwise.data.stored import StoredTraces, TraceRow, problem_from_json, write_traces
from forkwise.data.trace import forks
from forkwise.errors import UserError
from forkwise.launch.inputs.cache import CacheEntry, cache_key
from forkwise.launch.inputs.collect import accept_traces
from forkwise.launch.inputs.tokens import TRACES_FILE, samples_entry
from forkwise.launch.stages.context import RunContext
from forkwise.launch.stages.self_training import block_count, sample_own_traces
from forkwise.rl.checkpoint import has_tensors, latest_checkpoint
from forkwise.tasks.registry import BUILT_IN
from forkwise.tasks.synthesis.synthesize import Synthesis

_COUNTS_FILE, _BLOCK_FILE = "counts.json", "block.json"


def stored_samples(
    run: RunContext, name: str, stage: SftStage, start: Path
) -> tuple[StoredTraces, dict[str, Any]]:
    """Return the samples that a stage trains on, and the counts of those kept and dropped."""
    folder, entry = run.folder, samples_entry(run.folder, name)
    # A user's task may have been edited to judge otherwise, which matters until training begins.
    built_in = all(task.name in BUILT_IN for task in run.config.tasks_of(name).values())
    has_texts = folder.trace_file(name).is_file()
    may_reuse = latest_checkpoint(folder.checkpoints(name)) or (built_in and has_texts)
    key = _key(run, name, stage, start)
    if not (may_reuse and (stored := entry.find(key))):
        stored = entry.write(key, partial(_sample, run, name, stage, start, key))
    return StoredTraces(stored / TRACES_FILE), json.loads((stored / _COUNTS_FILE).read_bytes())


def _sample(
    run: RunContext, name: str, stage: SftStage, start: Path, key: str, target: Path
) -> None:
    """Sample the traces, and write their texts to the trace file and their tokens to `target`.

    That can take days, so each block is stored as it ends, and an interrupted run goes on from it.
    """
    folder, synthesis = run.folder, Synthesis([], 0, Counter())
    entries = [CacheEntry(folder, f"{name}-block{n}") for n in range(block_count(run, name))]
    blocks = [
        entry.find(key) or entry.write(key, partial(_sample_block, run, name, stage, start, number))
        for number, entry in enumerate(entries)
    ]
    for block in blocks:
        stored = json.loads((block / _BLOCK_FILE).read_bytes())
        problems = [problem_from_json(fields) for fields in stored["problems"]]
        synthesis += Synthesis(problems, stored["forked"], Counter(stored["dropped"]))
    with (target / TRACES_FILE).open("wb") as file:
        traces = (trace for block in blocks for trace in StoredTraces(block / TRACES_FILE))
        write_traces(file, map(TraceRow.of, traces))
    (target / _COUNTS_FILE).write_text(json.dumps(synthesis.counts()), encoding="utf-8")
    for entry in entries:  # before any refusal, after which the user may edit the task
        entry.remove()
    checkpoint = latest_checkpoint(checkpoints := folder.checkpoints(name))
    if not (checkpoint and has_tensors(checkpoint)):
        folder.write_traces(name, accept_traces(name, synthesis))
    elif [p.text for p in synthesis.traces] != folder.trace_texts(name):
        raise UserError(
            f"stages.{name}: the model's samples are not those of the checkpoint, as other "
            f"engine settings or hardware can cause. Go back to those, or delete {checkpoints}"
        )


def _sample_block(
    run: RunContext, name: str, stage: SftStage, start: Path, number: int, target: Path
) -> None:
    examples, dropped = sample_own_traces(run, name, stage, start, number)
    with (target / TRACES_FILE).open("wb") as file:
        write_traces(file, (TraceRow.of(example.trace) for example in examples))
    stored = {
        "problems": [vars(example.problem) for example in examples],
        "forked": sum(bool(forks(example.trace.root)) for example in examples),
        "dropped": dropped,
    }
    (target / _BLOCK_FILE).write_text(json.dumps(stored), encoding="utf-8")


def _key(run: RunContext, name: str, stage: SftStage, start: Path) -> str:
    """Hash what the samples follow from, but for the engine and the code, which may change."""
    config = run.config
    return cache_key(
        [config.seed, stage.samples, stage.temperature],
        [asdict(config.threads), asdict(config.latency)],
        [asdict(task) for task in config.tasks_of(name).values()],
        run.inputs.digest(name),
        sorted(run.folder.digests(start).items()),
    )
