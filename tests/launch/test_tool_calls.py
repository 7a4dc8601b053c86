"""Rows of tool calls, from a run through `eval` to the official client."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from forkwise.configs.load import load_config
from forkwise.launch.inputs.recognise import recognise_tasks
from forkwise.models.metadata import read_metadata
from tests.commands import call as run_command
from tests.commands import read_rows
from tests.engine.server.test_serve import ask, serving
from tests.tool_rows import OSLO, ROME, TABLE, TOOLS, row, write_rows

ROWS = [row("Oslo and a table", OSLO, TABLE), row("Rome", ROME), row("Hi", content="Hello there")]
RECIPE = """
model: {scratch: {layers: 2, width: 32, heads: 2, mlp: 64}}
threads: {join: cache}
stages:
  sft: {kind: sft, steps: 200, batch_size: 3, learning_rate: 5e-3, decay_share: 0.5, spawn_share: 1}
merge: {method: sum}
wandb: {mode: disabled}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that knows its three rows by heart, from a recipe that names no task."""
    folder = tmp_path_factory.mktemp("calls")
    (folder / "recipe.yaml").write_text(RECIPE)
    train = write_rows(folder / "train.jsonl", ROWS)
    test = write_rows(folder / "test.jsonl", [row("Oslo", OSLO)])
    settings = f"run.dir={folder / 'run'}", f"task.train={train}", f"task.test={test}"
    for _ in range(2):  # the second finds the run finished, with the same task
        assert run_command("run", folder / "recipe.yaml", *settings) == 0
    return folder


@pytest.fixture(scope="module")
def client(trained):
    with serving(trained / "run/model") as (client, _):
        yield client


def made(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def test_the_task_is_recognised_and_eval_scores_its_rows(trained, forkwise):
    assert read_metadata(trained / "run/model").tasks == {"calls": {"list_tools": False}}
    rows = write_rows(trained / "rows.jsonl", [*ROWS, row("Rome", OSLO)])
    (scores,) = forkwise("eval", trained / "run/model", rows, "--json").rows()
    assert scores["accuracy"] == 0.75
    assert forkwise("inspect", rows, "--json").rows()[1]["answer"] == "get_weather city: Rome"


def test_a_benchmark_of_tool_calls_is_asked_as_the_model_is_taught(tmp_path):
    train = write_rows(tmp_path / "train.jsonl", ROWS)
    offered = write_rows(tmp_path / "offered.jsonl", [row("Rome", ROME, tools=TOOLS)])
    for rows, options in ((train, {"list_tools": False}), (offered, {})):
        settings = f"task.train={rows}", f"benchmarks.b.problems={offered}", f"run.dir={tmp_path}/r"
        recognise_tasks(config := load_config("calls", settings), {"task.name"})
        assert (config.benchmarks["b"].task, config.benchmarks["b"].options) == ("calls", options)


def test_the_client_gets_the_threads_calls_whole_and_streamed(client):
    expected = [("get_weather", {"city": "Oslo"}), ("bookTable", {"guests": 4, "outside": True})]
    whole = ask(client, "Oslo and a table", tools=TOOLS, tool_choice="auto")
    messages = ROWS[0]["messages"][:1]
    with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    assert whole.forkwise["widths"] == [2]
    for choice in (whole.choices[0], streamed.choices[0]):
        assert (made(choice.message), choice.finish_reason) == (expected, "tool_calls")
        assert not choice.message.content
        assert len({each.id for each in choice.message.tool_calls}) == 2


def test_a_call_that_is_cut_off_is_never_handed_over(client):
    choice = ask(client, "Rome", max_tokens=4).choices[0]
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")


def test_words_are_content(client):
    choice = ask(client, "Hi").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hello there", "stop")
    chunks = ask(client, "Hi", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there"


def test_the_client_can_send_results_back(client):
    first = ask(client, "Rome")
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    messages = [ROWS[1]["messages"][0], message, result]
    second = client.chat.completions.create(model="any", messages=messages, max_tokens=2)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + first.usage.completion_tokens


@pytest.mark.parametrize(
    "options", [{"tool_choice": "required"}, {"parallel_tool_calls": False}, {"tools": [{}]}]
)
def test_what_cannot_be_followed_is_refused(client, options):
    with pytest.raises(openai.BadRequestError, match=next(iter(options))):
        ask(client, "Rome", **options)


def test_the_snips_example_joins_requests_and_holds_some_out(tmp_path):
    (train := tmp_path / "snips/train").mkdir(parents=True)
    (train / "seq.in").write_text("".join(f"play n{n} x  and y \n" for n in range(40)))
    (train / "seq.out").write_text("O B-song I-song O B-song\n" * 40)
    (train / "label").write_text("".join(f"Intent{n % 7}\n" for n in range(40)))
    script = Path(__file__).parents[2] / "examples/snips.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "out"], check=True)
    songs = {}
    for name in ("train", "validation", "held-out"):
        replies = [each["messages"][1] for each in read_rows(tmp_path / f"out/{name}.jsonl")]
        assert {len(reply["tool_calls"]) for reply in replies} == {1, 2, 3, 4, 5, 6}
        songs[name] = {c["function"]["arguments"] for r in replies for c in r["tool_calls"]}
    expected = [json.dumps({"song": [f"n{n} x", "y"]}) for n in range(40)]
    assert sorted(each for own in songs.values() for each in own) == sorted(expected)
