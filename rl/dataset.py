"""From traces as text to the trees that SFT trains on."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from forkwise.configs.schema import GrpoStage, Threads
from forkwise.data.left_out import LeftOut
from forkwise.data.packing import pack
from forkwise.data.problems import Problem
from forkwise.data.tokenization import training_trace
from forkwise.data.trace import Trace, forks, length
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.models.context import context_length
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.rl.spec import StageSpec
from forkwise.tasks.synthesis.synthesize import Synthesis


def tokenize(synthesis: Synthesis, model: Path, rules: Threads) -> tuple[Synthesis, list[Trace]]:
    """The traces that the model can train on, as problems and as trees. The others are named."""
    config = load_model_config(model)
    vocabulary, room = load_vocabulary(model, config), context_length(config)
    traces, left_out = tokenize_for(synthesis.traces, vocabulary, room, rules, "the traces")
    kept = [synthesis.traces[index] for index in traces]
    forked = sum(bool(forks(trace.root)) for trace in traces.values())
    return Synthesis(kept, forked, synthesis.dropped + left_out.report()), [*traces.values()]


def tokenize_for(
    problems: Sequence[Problem], vocabulary: ModelVocabulary, room: int, rules: Threads, name: str
) -> tuple[dict[int, Trace], LeftOut]:
    """The trees that fit a template and a context of `room` tokens, by index. Nothing is cut.

    If most rows of the user's files do not fit, the model does not suit the data: that is an error.
    """
    traces, left_out = {}, LeftOut()
    for index, problem in enumerate(problems):
        try:
            trace = training_trace(problem, vocabulary, rules)
        except UserError as error:
            left_out.add(problem, f"because {error}")
            continue
        if pack(trace).extent() <= room:
            traces[index] = trace
        else:
            left_out.add(problem, f"that overflow the model's context of {room} tokens")
    left_out.refuse_most_of(problems, name)
    return traces, left_out


_BATCHES_A_WINDOW = 16


def step_indices(spec: StageSpec) -> list[list[int]]:
    """List each step's traces or problems by index. No world size can change this order."""
    stage, rng = spec.stage, Random(f"{spec.seed}/{spec.name}/order")
    if isinstance(stage, GrpoStage):
        size = stage.prompts
        order = _epochs(len(spec.problems), stage.steps * size, rng)
    else:
        size = stage.traces_per_step()
        lengths = [len(trace.prompt) + length(trace.root) for trace in spec.traces]
        order = _by_length(_epochs(len(lengths), stage.steps * size, rng), lengths, size, rng)
    return [order[start : start + size] for start in range(0, len(order), size)]


def _epochs(size: int, count: int, rng: Random) -> list[int]:
    """`count` indices below `size`: all of them, shuffled, as often as it takes."""
    order: list[int] = []
    while len(order) < count:
        order += rng.sample(range(size), size)
    return order[:count]


def _by_length(
    order: Sequence[int], lengths: Sequence[int], batch_size: int, rng: Random
) -> list[int]:
    """Regroup neighbours into batches of similar length, which are easy to share out evenly."""
    regrouped: list[int] = []
    window = batch_size * _BATCHES_A_WINDOW
    for start in range(0, len(order), window):
        near = sorted(order[start : start + window], key=lengths.__getitem__)
        batches = [near[i : i + batch_size] for i in range(0, len(near), batch_size)]
        rng.shuffle(batches)
        regrouped += [index for batch in batches for index in batch]
    return regrouped
