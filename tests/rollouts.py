"""Made-up rollouts, for tests of what is computed from them."""

from dataclasses import replace

from forkwise.data.problems import Problem
from forkwise.data.response import Response
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Span, Status, Thread, Trace


def response(question="q", path=10, **changes):
    """A sequential response of `path` tokens."""
    trace = Trace((), Thread((Span((0,) * path, sampled=True),)))
    plain = Response(question, "", "", Status.COMPLETE, path, path, path, path, [], 0, trace, [])
    return replace(plain, **changes)


def rollout(question="q", path=10, *, correct=True, difficulty="", choices=(), **changes):
    problem = Problem(question, "", difficulty=difficulty, choices=choices)
    return Rollout(problem, response(question, path, **changes), correct)
