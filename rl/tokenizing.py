"""From traces as text to the trees that SFT trains on."""

from collections import Counter
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from forkwise.configs.schema import Threads
from forkwise.data.layout import pack
from forkwise.data.text import parse
from forkwise.data.trace import Trace, forks
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.support import check_fits, context_length
from forkwise.tasks.synthesis import Synthesis


def tokenize(synthesis: Synthesis, model: Path, rules: Threads) -> tuple[Synthesis, list[Trace]]:
    """A file's row that is too long is an error, which its owner can mend. A draw is dropped."""
    config = AutoConfig.from_pretrained(model)
    vocabulary = ModelVocabulary(AutoTokenizer.from_pretrained(model))
    room = context_length(config)
    kept, traces = [], []
    for problem in synthesis.traces:
        prompt = vocabulary.conversation(problem.turns())
        trace = Trace(prompt, parse(problem.text, vocabulary, rules))
        if (needed := pack(trace).extent()) <= room:
            kept.append(problem)
            traces.append(trace)
        elif problem.source:
            check_fits(needed, config, problem)
    reason = f"that overflow the model's context of {room} tokens"
    dropped = synthesis.dropped + Counter({reason: len(synthesis.traces) - len(kept)})
    return Synthesis(kept, sum(bool(forks(trace.root)) for trace in traces), dropped), traces
