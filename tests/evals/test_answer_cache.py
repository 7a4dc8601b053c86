"""`eval` against a server that dies, and what `--rollouts` may replace."""

import json
import os
from dataclasses import dataclass, field

import pytest

from forkwise.data.response import build_response
from tests.commands import read_rows
from tests.servers import Handler, listening
from tests.support import plain_model, vocabulary

WORDS = vocabulary()
PROBLEMS = 12


@dataclass
class State:
    lives: float = float("inf")  # requests that it will still answer
    model: str = "served"
    answered: list = field(default_factory=list)


class Completions(Handler):
    """Its answer follows from the request's seed, so one that was drawn wrongly shows."""

    def do_GET(self):
        self.reply({"object": "list", "data": [{"id": self.server.state.model}]})

    def do_POST(self):
        state, asked = self.server.state, json.loads(self.body())
        if state.lives <= 0:
            return self.reply({"error": {"message": "gone"}}, 503)
        state.lives -= 1
        state.answered.append(asked)
        ids = [*WORDS.encode("a" * (asked["seed"] % 7) + f" {asked['seed'] % 2}"), WORDS.end]
        event = json.dumps({"choices": [{"text": "", "token_ids": ids}]})
        return self.reply(f"data: {event}\n\n".encode(), 200, {"Content-Type": "text/event-stream"})


@pytest.fixture
def server():
    with listening(Completions, State()) as state:
        yield state


@pytest.fixture
def evaluate(server, forkwise, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    plain_model("llama").config.save_pretrained("model")
    WORDS.tokenizer.save_pretrained("model")
    rows = (json.dumps({"question": f"{n} add", "answer": n % 2}) for n in range(PROBLEMS))
    (tmp_path / "test.jsonl").write_text("\n".join(rows))

    def run(*arguments, lives=float("inf")):
        server.lives, server.answered = lives, []
        command = ["eval", "model", "test.jsonl", "--json", "--batch-size", 1, "server.retries=0"]
        return forkwise(*command, "--server", server.url, *arguments)

    return run


def timeless(figures):
    if not isinstance(figures, dict):
        return figures
    return {key: timeless(value) for key, value in figures.items() if "seconds" not in key}


@pytest.mark.slow
@pytest.mark.parametrize("lives", [5, 2 * PROBLEMS, 5 * PROBLEMS + 1])
def test_the_same_command_goes_on_from_the_answers_before_a_server_died(
    evaluate, server, tmp_path, lives
):
    asked = ["--samples", 2, "--baseline", "sequential", "--baseline", "vote=3"]
    (unbroken,) = evaluate(*asked).rows()
    requests = server.answered

    died = evaluate(*asked, lives=lives)
    assert (died.code, "HTTP 503" in died.err) == (2, True)
    assert evaluate(*asked, lives=2).code == 2
    (resumed,) = evaluate(*asked, "server.timeout=60").rows()

    assert server.answered == requests[lives + 2 :]
    assert timeless(resumed) == timeless(unbroken)
    assert not [*(tmp_path / "cache/forkwise/eval").iterdir()]


def test_rollouts_has_the_finished_answers_and_then_all(evaluate, tmp_path):
    assert evaluate("--rollouts", "whole.jsonl").code == 0
    whole = read_rows(tmp_path / "whole.jsonl")
    assert evaluate("--rollouts", "out.jsonl", lives=5).code == 2
    assert read_rows(tmp_path / "out.jsonl") == whole[:5]
    assert evaluate("--rollouts", "out.jsonl", lives=PROBLEMS - 5).code == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_ctrl_c_keeps_the_answers_too(evaluate, server, monkeypatch):
    def interrupted(*arguments):
        if len(server.answered) > 4:
            raise KeyboardInterrupt
        return build_response(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("forkwise.engine.reasoner.build_response", interrupted)
        assert "4 answers are kept" in evaluate().err
    assert evaluate().rows()[0]["problems"] == PROBLEMS
    assert len(server.answered) == PROBLEMS - 4


@pytest.mark.parametrize(
    "change",
    ["--seed 1", "--temperature 0.5", "threads.max_tokens=99", "served", "folder", "problems"],
)
def test_answers_of_another_model_problem_set_or_setting_are_not_reused(
    evaluate, server, tmp_path, change
):
    assert "5 answers are kept" in evaluate(lives=5).err
    arguments = []
    if change == "served":
        server.model = "another"
    elif change == "folder":
        os.utime("model/config.json", (1, 1))
    elif change == "problems":
        (file := tmp_path / "test.jsonl").write_text(file.read_text().replace("11 add", "12 add"))
    else:
        arguments = change.split()
    assert evaluate(*arguments).code == 0
    assert len(server.answered) == PROBLEMS


def test_filters_reach_the_server_and_tell_kept_answers_apart(evaluate, server):
    sampled = ["--temperature", 0.5, "--top-k", 5]
    assert "5 answers are kept" in evaluate(*sampled, lives=5).err
    assert evaluate(*sampled, "--top-p", 0.9).code == 0
    assert [(each["top_p"], each["top_k"]) for each in server.answered] == [(0.9, 5)] * PROBLEMS


def test_kept_answers_are_judged_by_the_golds_of_today(evaluate, server, tmp_path):
    assert evaluate(lives=PROBLEMS - 1).code == 2
    rows = (json.dumps(row | {"answer": 7}) for row in read_rows(tmp_path / "test.jsonl"))
    (tmp_path / "test.jsonl").write_text("\n".join(rows))
    assert (evaluate().rows()[0]["accuracy"], len(server.answered)) == (0, 1)


def test_eval_runs_where_no_cache_can_be_made(evaluate, tmp_path):
    (tmp_path / "cache").write_text("a file")
    result = evaluate()
    assert (result.rows()[0]["problems"], "XDG_CACHE_HOME" in result.err) == (PROBLEMS, True)


def test_rollouts_replaces_only_its_own_unchanged_file(evaluate, server, tmp_path):
    (theirs := tmp_path / "train.jsonl").write_text('{"question": "mine", "answer": 1}\n')
    assert [evaluate("--rollouts", "out.jsonl", "--limit", n).code for n in (2, 3)] == [0, 0]
    edited = tmp_path / "out.jsonl"
    assert len(read_rows(edited)) == 3
    edited.write_text(edited.read_text() + '{"note": "mine"}\n')
    (link := tmp_path / "link.jsonl").symlink_to(theirs)
    for file in (theirs, edited, link):
        before = file.read_bytes()
        refused = evaluate("--rollouts", file)
        assert (refused.code, file.name in refused.err, server.answered) == (2, True, [])
        assert file.read_bytes() == before
