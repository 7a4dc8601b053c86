"""From traces as text to the trees that SFT trains on."""

from collections.abc import Sequence
from pathlib import Path

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Threads
from forkwise.data.layout import pack
from forkwise.data.left_out import LeftOut
from forkwise.data.problems import Problem
from forkwise.data.trace import Trace, forks
from forkwise.data.training_text import training_trace
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.folder import load_model_config, load_vocabulary
from forkwise.engine.support import context_length
from forkwise.tasks.synthesis import Synthesis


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
