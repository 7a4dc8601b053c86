"""Everything that a run reads, gathered and checked before any model loads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from random import Random

from forkwise.configs.schema import Config
from forkwise.console import quiet_libraries
from forkwise.data.problems import Problem, texts_of
from forkwise.data.tokenization import TraceTokenizer
from forkwise.errors import UserError
from forkwise.launch.inputs.collect import Collected, collect_problems
from forkwise.launch.inputs.fit import ThreadsMismatch, fit_token_limits
from forkwise.launch.inputs.inherit import inherit_from_model
from forkwise.launch.inputs.snapshot import Snapshot
from forkwise.launch.inputs.sources import check_inputs, check_model_and_reward
from forkwise.launch.inputs.tokens import RunTokens
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.tasks.held_out import ProblemSet
from forkwise.tasks.synthesis.synthesize import synthesize

_SAMPLE = 500  # problems of each task, for estimating a new model's vocabulary


@dataclass(frozen=True)
class Inputs(Collected):
    own: dict[str, dict[str, ProblemSet]]  # by stage and label: the held-out sets of its own tasks
    tokenizer: Callable[[], TraceTokenizer]  # loaded on first use, since it needs torch
    tokens: RunTokens
    snapshot: Snapshot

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
    folder, snapshot = RunFolder(Path(config.run.dir)), Snapshot(config)
    started = folder.begun()  # also the stages that have no trace file
    try:
        if collected := snapshot.load() if started else None:
            check_model_and_reward(config)
        else:
            with snapshot.recording():
                sources, held_out = check_inputs(config)
                unset = inherit_from_model(config, unset)
                collected = collect_problems(config, sources, held_out, begun, unset)
        if not started and config.threads.max_total_tokens is None:
            unset = {*unset, "threads.max_total_tokens"}
        train = collected.train
        tokenizer = cache(lambda: _load_tokenizer(config, chain(*train.values())))
        tokens = RunTokens(folder, tokenizer, train, collected.digests)
        # Until it trains, a run with generated traces and a set limit need not load a tokenizer.
        measure_all = training or "threads.max_tokens" in unset
        new = {
            name: train[name]
            for name in collected.syntheses
            if name not in started and (measure_all or any(p.source for p in train[name]))
        }
        fit_token_limits(config.threads, new, tokens, unset)
    except ThreadsMismatch as error:
        if not begun:
            raise
        raise UserError(
            f"{error}. The run in {config.run.dir} has begun, and keeps its settings: do so in a "
            "new run.dir, with model.name set to this run's last model"
        ) from None
    sets = {label: s for label, s in collected.held_out.items() if isinstance(s, ProblemSet)}
    own = {name: {label: sets[label] for label in config.tasks_of(name)} for name in config.stages}
    return Inputs(**vars(collected), own=own, tokenizer=tokenizer, tokens=tokens, snapshot=snapshot)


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
