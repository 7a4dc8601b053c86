"""A judge's service on loopback, and short ways to call a reward."""

import json
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from forkwise.data.problems import Problem
from forkwise.data.rollout import Rollout
from tests.rollouts import response
from tests.servers import Handler, listening

ONE_RANK = SimpleNamespace(rank=0, size=1, gather=lambda value: [value])


def numbered(count):
    return [Problem(f"q{number}", str(number)) for number in range(count)]


def rewards_of(reward, problems, group=2, ranks=ONE_RANK, text="so 4"):
    reward.prepare(problems)
    rollouts = [Rollout(p, response(text=text), True, reward=1.0) for p in problems]
    return reward(rollouts, group, ranks)


class _Judge(Handler):
    """A chat endpoint. `state.answer(text)` gives a reply's content, or the name of a fault."""

    def do_POST(self):
        state = self.server.state
        with suppress(OSError, ValueError):  # the client may have given up
            state.asked.append(text := json.loads(self.body())["messages"][-1]["content"])
            match answer := state.answer(text):
                case "hang":
                    state.closed.wait()
                case "500":
                    self.reply({"error": {"message": "overloaded"}}, 500)
                case "garbage":
                    self.reply(b"<html>")
                case _:
                    self.reply({"choices": [{"message": {"role": "assistant", "content": answer}}]})


class _KeptAlive(_Judge):
    protocol_version = "HTTP/1.1"


@contextmanager
def judge_service(answer):
    state = SimpleNamespace(answer=answer, asked=[], closed=threading.Event())
    with listening(_KeptAlive, state):
        try:
            yield state
        finally:
            state.closed.set()


def once_all_arrive(count, answer=str, alone=0):
    """Answer the first `alone` requests at once, and the others only if `count` wait together."""
    barrier, seen = threading.Barrier(count, timeout=60), []

    def held(text):
        seen.append(text)
        if len(seen) > alone:
            barrier.wait()
        return answer(text)

    return held
