"""The best possible plan for a problem of the `powers` task, found by trying every plan."""

from collections.abc import Iterator
from itertools import combinations

from forkwise import Problem, Response
from forkwise.configs.schema import Latency
from forkwise.data.latency import latency
from forkwise.data.response import build_response
from forkwise.data.text import parse
from forkwise.data.trace import Trace
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.tasks.builtin.powers import Powers


def every_trace(problem: Problem) -> Iterator[str]:
    """Yield a solution for each grouping of neighbouring terms, the sequential solution first."""
    terms = problem.question.count("^")
    for size in range(terms):
        for cuts in combinations(range(1, terms), size):
            yield Powers().trace_with_cuts(problem, cuts)


def best_response(problem: Problem, vocabulary: ModelVocabulary, hardware: Latency) -> Response:
    """Return the solution with the least latency. A tie goes to the one with fewer threads."""
    plans = (parse(text, vocabulary) for text in every_trace(problem))
    best = min(plans, key=lambda plan: latency(plan, hardware))
    trace = Trace(vocabulary.prompt(problem.question), best)
    return build_response(problem.question, trace, vocabulary, hardware)
