"""Against a scripted server that streams as SGLang documents it, and fails in many ways."""

import json
import threading
import time
from dataclasses import dataclass, field

import pytest

from forkwise import Branch, Reasoner, UserError, race
from forkwise.data.text import parse
from forkwise.data.trace import Fork
from tests.servers import Handler, listening
from tests.support import plain_model, vocabulary

WORDS = vocabulary()
LOSER = "x" * 400


def text_with(loser):
    return race([Branch("a", loser, None, cancelled=True), Branch("b", "yes", "12")]) + "so 12"


def continuations(thread, context):
    """What the model samples after each context that it may be asked with."""
    for part in thread.parts:
        if isinstance(part, Fork):
            for child in part.children:
                yield from continuations(child, context)
            continue
        for at in range(len(part.ids) * part.sampled):
            yield context + part.ids[:at], part.ids[at:]
        context += part.ids


SCRIPT = dict(continuations(parse(text_with(LOSER), WORDS), WORDS.prompt("q")))
EXPECTED = text_with(LOSER[:6])  # as many tokens as the winner wrote


@dataclass
class State:
    faults: list = field(default_factory=list)  # of the next requests
    models: tuple = ("served",)
    owner: str = "other"
    requests: list = field(default_factory=list)
    left: threading.Event = field(default_factory=threading.Event)


class Completions(Handler):
    def do_GET(self):
        state = self.server.state
        self.reply({"data": [{"id": name, "owned_by": state.owner} for name in state.models]})

    def do_POST(self):
        state, asked = self.server.state, json.loads(self.body())
        state.requests.append(asked | {"key": self.headers["Authorization"], "path": self.path})
        fault = state.faults.pop(0) if state.faults else None
        if isinstance(fault, int):
            said = {"error": {"message": f"no: {self.headers['Authorization']}"}}
            return self.reply(said, fault, {"Retry-After-Ms": 1})
        self.send_response(200)
        self.end_headers()
        if fault == "silent":
            return time.sleep(1)
        try:
            while fault == "pings":
                self.wfile.write(b": ping\n\n")
                time.sleep(0.05)
            return self.stream(asked, fault)
        except OSError:
            return state.left.set()

    def stream(self, asked, fault):
        for token in SCRIPT[tuple(asked["prompt"])]:
            if fault == "broken" and token in asked["stop_token_ids"]:
                return
            finish = "stop" if token in asked["stop_token_ids"] else None
            choice = {"text": WORDS.decode([token]), "token_ids": [token], "finish_reason": finish}
            choice |= fault if isinstance(fault, dict) else {}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            if finish:
                return
            time.sleep(0.01)


@pytest.fixture
def server():
    with listening(Completions, State()) as state:
        yield state


@pytest.fixture
def reasoner(server, tmp_path):
    plain_model("llama").config.save_pretrained(tmp_path)
    WORDS.tokenizer.save_pretrained(tmp_path)
    return lambda *settings: Reasoner(tmp_path, f"server.url={server.url}", *settings)


def test_a_race_is_decided_in_tokens_and_its_loser_is_cut_off(server, reasoner, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-server")
    assert reasoner("threads.max_width=2").generate("q").text == EXPECTED
    assert server.left.wait(2)  # it would take four seconds to finish
    first = server.requests[0]
    assert (first["path"], first["model"], first["key"]) == ("/v1/completions", "served", None)
    bans = [{WORDS.decode([int(token)]) for token in r["logit_bias"]} for r in server.requests]
    assert all("<join>" in banned for banned in bans)
    assert ["<task>" in banned for banned in bans[:4]] == [False, False, False, True]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({}, (0, 1, -1)),
        ({"top_p": 0.95}, (1, 0.95, -1)),
        ({"top_k": 20}, (1, 1, 20)),
        ({"temperature": 0.6, "top_p": 0.9, "top_k": 10**30}, (0.6, 0.9, -1)),
        ({"temperature": 0, "top_k": 20}, (0, 1, 20)),
    ],
    ids=range(5),
)
def test_every_thread_states_its_sampling_so_that_no_servers_default_applies(
    server, reasoner, given, sent
):
    assert reasoner().generate("q", **given).text == EXPECTED
    assert {(r["temperature"], r["top_p"], r["top_k"]) for r in server.requests} == {sent}
    assert {r["min_p"] for r in server.requests} == {0}


@pytest.mark.parametrize(
    "given",
    [{"top_p": value} for value in (0, 1.01, float("nan"), None)]
    + [{"top_k": value} for value in (-1, 0.5, True)],
    ids=str,
)
def test_a_bad_filter_is_refused_before_any_request(server, reasoner, given):
    with pytest.raises(UserError, match=f"{next(iter(given))} must be"):
        reasoner().generate("q", **given)
    assert not server.requests


@pytest.mark.parametrize(
    "faults", [[503, 429], [None, None, "broken"], ["silent"]], ids=["busy", "broken", "silent"]
)
def test_passing_faults_change_no_answer(server, reasoner, faults):
    server.faults = faults
    assert reasoner("server.timeout=0.5").generate("q").text == EXPECTED
    assert not server.faults


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (401, r"HTTP 401 \(no: Bearer \[key\]\).*server\.key_variable"),
        (500, "HTTP 500"),
        ("silent", "broke off a reply.*server.timeout"),
        ("pings", "no token came in time"),
        ({"token_ids": None, "finish_reason": "stop"}, "sends no token ids"),
        ({"token_ids": [10**6]}, "a token that the model does not have"),
        ({"token_ids": [40], "finish_reason": "length"}, "Give it a longer context"),
    ],
    ids=range(7),
)
def test_lasting_faults_are_named_and_the_next_answer_is_whole(
    server, reasoner, monkeypatch, fault, cause
):
    monkeypatch.setenv("KEY", "secret")
    loaded = reasoner("server.retries=1", "server.timeout=0.5", "server.key_variable=KEY")
    server.faults = [fault] * 2
    with pytest.raises(UserError, match=cause):
        loaded.generate("q")
    server.faults = []
    assert loaded.generate("q").text == EXPECTED


@pytest.mark.parametrize("named", [[], ["server.model=served"]])
def test_sglang_is_not_asked_for_the_end_of_its_context(server, reasoner, named):
    server.owner = "sglang"
    loaded = reasoner("threads.max_tokens=9999", *named)
    loaded.generate("q")
    first, context = server.requests[0], loaded.config.max_position_embeddings
    assert len(first["prompt"]) + first["max_tokens"] == context - 6


def test_a_server_of_several_models_needs_a_name(server, reasoner):
    server.models = "one", "two"
    with pytest.raises(UserError, match=r"one.*two.*set server\.model"):
        reasoner()
    reasoner("server.model=two").generate("q")
    assert server.requests[0]["model"] == "two"
