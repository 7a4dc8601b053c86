"""Everything that a run reads, gathered and checked before any model loads."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from random import Random

from forkwise.configs.schema import Config
from forkwise.console import quiet_libraries
from forkwise.data.problems import Problem, texts_of
from forkwise.data.tokenization import TraceTokenizer
from forkwise.errors import UserError
from forkwise.launch.inputs.assignment import Assignment, assignments
from forkwise.launch.inputs.borrow import borrow_problems, fitting_key
from forkwise.launch.inputs.collect import Collected, collect_problems
from forkwise.launch.inputs.fit import ThreadsMismatch, fit_token_limits
from forkwise.launch.inputs.inherit import inherit_from_model
from forkwise.launch.inputs.segments import earlier_segments, extend_problems
from forkwise.launch.inputs.snapshot import Snapshot
from forkwise.launch.inputs.sources import check_inputs, check_model_and_reward, load_benchmarks
from forkwise.launch.inputs.tokens import RunTokens
from forkwise.launch.run_folder.dependencies import has_teacher
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.matching import Reuse, likely_names, match, open_source
from forkwise.launch.run_folder.segments import Segment, read_segments
from forkwise.tasks.held_out import BenchmarkSet, ProblemSet
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.synthesis.synthesize import synthesize

_SAMPLE = 500  # problems of each task, for estimating a new model's vocabulary


@dataclass(frozen=True)
class Inputs(Collected):
    own: dict[str, dict[str, ProblemSet]]  # by stage and label: the held-out sets of its own tasks
    benchmarks: dict[str, BenchmarkSet]
    tokenizer: Callable[[], TraceTokenizer]  # loaded on first use, since it needs torch
    tokens: RunTokens
    snapshot: Snapshot
    assigned: dict[str, Assignment]  # by stage: what its teacher gets
    segments: dict[str, list[Segment]]  # by stage, if its steps were raised or now are
    fitting_key: str  # of the settings before their limits were fitted
    is_borrowed: bool  # whether the problems and limits are those of the run in `run.reuse`
    reuse: Reuse | None = None  # what a run that has not begun takes from `run.reuse`

    def digest(self, stage: str) -> str:
        """The hash of the problems that a stage is trained and tested on."""
        return self.digests[stage]

    def store(self, *, training: bool) -> None:
        """Write the run's cache, under its lock. Training then holds no problem in memory."""
        self.tokens.store()
        if training:
            self.snapshot.store(self)

    def check_prompts(self) -> None:
        """Name the rows of files that the model cannot be asked, and refuse if most are such."""
        for name, problems in self.train.items():
            # Generated problems are too many to check before their stage.
            if name not in self.syntheses and problems[0].source:
                self.tokens.prompts(name)[1].report()


def sample_texts(config: Config) -> list[str]:
    """Sample some of the questions and traces of a run."""
    found: list[Problem] = []
    for source in check_inputs(config)[0].values():
        sample = source.problems.train(_SAMPLE, str(config.seed))[:_SAMPLE]
        made = synthesize(source.held_out.task, sample, 0.5, config.threads, Random(config.seed))
        found += [*sample, *made.traces]
    return list(texts_of(found))


def gather_inputs(
    config: Config,
    begun: Mapping[str, Path],
    unset: Collection[str] = (),
    *,
    training: bool = False,
) -> Inputs:
    """Read or generate the problems and traces that each stage trains on. Nothing is written.

    `begun` has the trace file of each stage that is finished or has a checkpoint. The settings
    in `unset` are changed in `config`, to follow the model and to fit the traces.
    """
    if (source := open_source(config)) is None:
        return _gather(config, begun, unset, training, None)
    names, given = likely_names(config, source), replace(config.threads)
    while True:
        # A teacher is not asked for the traces that the source has, unless they prove not to match.
        stages = [name for name in names if name in config.stages]
        taught = {n: source.trace_file(n) for n in stages if has_teacher(config.stages[n])}
        inputs = _gather(config, taught, unset, training, source)
        reuse = match(config, inputs, source)
        if reuse.entries.keys() >= taught.keys():
            for name in reuse.entries:
                inputs.tokens.discard(name)
            return replace(inputs, reuse=reuse)
        names, config.threads = [*reuse.entries], replace(given)


def _gather(
    config: Config,
    begun: Mapping[str, Path],
    unset: Collection[str],
    training: bool,
    source: RunFolder | None,
) -> Inputs:
    folder, snapshot = RunFolder(Path(config.run.dir)), Snapshot(config)
    started = folder.begun()  # also the stages that have no trace file
    check_model_and_reward(config)
    benchmarks, segments = load_benchmarks(config), earlier_segments(config, folder)
    assigned = {}
    # The stored problems follow the recorded segments, which a stage that starts again loses.
    collected = snapshot.load() if started and segments == read_segments(folder) else None
    try:
        with snapshot.recording():
            # A mistake in a file is named before the Hub is asked about the model.
            checked = None if collected or source else check_inputs(config, benchmarks)
            unset = inherit_from_model(config, unset)
            if not started and config.threads.max_total_tokens is None:
                unset = {*unset, "threads.max_total_tokens"}
            key = fitting_key(config, unset)
            borrowed = borrow_problems(config, source, key) if source else None
            if not (collected := collected or borrowed):
                sources, held_out = checked or check_inputs(config, benchmarks)
                assigned = assignments(config, sources, started, unset)
                collect = partial(
                    collect_problems, sources=sources, held_out=held_out, begun=begun, unset=unset
                )
                collected = collect(config)
                segments = {
                    name: extend_problems(config, sources, collected, name, rows, collect)
                    for name, rows in segments.items()
                }
        train = collected.train
        _check_reward_columns(config, train)
        tokenizer = cache(lambda: _load_tokenizer(config, chain(*train.values())))
        tokens = RunTokens(folder, tokenizer, train, collected.digests)
        # Until it trains, a run with generated traces and a set limit need not load a tokenizer.
        measure_all = training or "threads.max_tokens" in unset
        new = {
            name: train[name]
            for name in config.stages
            if (name in collected.syntheses or name in assigned)
            and name not in started
            and (measure_all or any(p.source for p in train[name]))
        }
        fit_token_limits(config.threads, {} if borrowed else new, tokens, unset)
    except ThreadsMismatch as error:
        if not (begun and started):
            raise
        raise UserError(
            f"{error}. The run in {config.run.dir} has begun, and keeps its settings: do so in a "
            "new run.dir, with model.name set to this run's last model"
        ) from None
    sets = {label: s for label, s in collected.held_out.items() if isinstance(s, ProblemSet)}
    own = {name: {label: sets[label] for label in config.tasks_of(name)} for name in config.stages}
    return Inputs(
        **vars(collected),
        own=own,
        benchmarks=benchmarks,
        tokenizer=tokenizer,
        tokens=tokens,
        snapshot=snapshot,
        assigned=assigned,
        segments=segments,
        fitting_key=key,
        is_borrowed=bool(borrowed),
    )


def _check_reward_columns(config: Config, train: Mapping[str, Sequence[Problem]]) -> None:
    """Refuse a reward that takes a column which the problems of a GRPO stage lack."""
    pools = [train[name] for name, stage in config.stages.items() if stage.kind == "grpo"]
    if pools and config.reward.function:
        reward = load_reward(config.reward.function)
        for problems in pools:
            reward.prepare(problems)


def _load_tokenizer(config: Config, problems: Iterable[Problem]) -> TraceTokenizer:
    """Load the tokenizer of the run's first model, or make it, if the run has not begun."""
    from forkwise.models.context import context_length
    from forkwise.models.init import starting_vocabulary, tagged_vocabulary

    quiet_libraries()
    if (folder := RunFolder(Path(config.run.dir))).begun() and folder.initial_model.is_dir():
        model, vocabulary = tagged_vocabulary(str(folder.initial_model), {})
    else:
        model, vocabulary = starting_vocabulary(config, texts_of(problems))
    return TraceTokenizer(context_length(model), vocabulary, config.threads)
