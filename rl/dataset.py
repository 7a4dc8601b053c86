"""Turning traces in text form into the token trees that SFT trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkwise.configs.schema import Threads
from forkwise.data.left_out import LeftOut
from forkwise.data.packing import pack
from forkwise.data.problems import Problem, Turn
from forkwise.data.tokenization import SftExample, training_trace
from forkwise.data.trace import Trace
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError


@dataclass(frozen=True)
class TraceTokenizer:
    """A run's tokenizer. It keeps its results, so a trace is tokenized once for all its uses."""

    context_length: int
    vocabulary: ModelVocabulary
    rules: Threads
    _results: dict[tuple[tuple[Turn, ...], str], Trace | str] = field(default_factory=dict)

    def examples(self, problems: Sequence[Problem], name: str) -> tuple[list[SftExample], LeftOut]:
        """Tokenize the problems' traces, leaving out those that do not fit. Nothing is cut.

        It is an error if most rows of the user's files do not fit.
        """
        examples, left_out = [], LeftOut()
        for problem in problems:
            if (key := (problem.turns(), problem.text)) not in self._results:
                self._results[key] = self._trace_or_reason(problem)
            if isinstance(result := self._results[key], Trace):
                examples.append(SftExample(problem, result))
            else:
                left_out.add(problem, result)
        left_out.refuse_most_of(problems, name)
        return examples, left_out

    def _trace_or_reason(self, problem: Problem) -> Trace | str:
        try:
            trace = training_trace(problem, self.vocabulary, self.rules)
        except UserError as error:
            return f"because {error}"
        if pack(trace).extent() > self.context_length:
            return f"that overflow the model's context of {self.context_length} tokens"
        return trace
