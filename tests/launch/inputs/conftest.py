import json
from collections import Counter

import pytest
import yaml

from forkwise.data import tokenization
from forkwise.data.loaders import problems
from forkwise.data.markup import Branch, spawn
from forkwise.models import context
from tests.templates import save_base_model


def row(number, work="2"):
    response = spawn([Branch("a", work, "2")] * 2) + "The answer is 5."
    return {"question": f"Word {number}?", "response": response, "answer": "5"}


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture
def write(tmp_path, monkeypatch, base):
    """Makes a recipe in the working directory, and returns a function that writes its rows."""
    monkeypatch.chdir(tmp_path)
    recipe = {
        "run": {"dir": "run"},
        "model": {"name": str(base)},
        "task": {"name": "math", "train": "train.jsonl", "test": "test.jsonl"},
        "threads": {"max_tokens": 40},
        "stages": {"sft": {"kind": "sft", "steps": 4, "batch_size": 2}},
        "wandb": {"mode": "disabled"},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def write(rows, name="train"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))

    write([row("x")], "test")
    write(map(row, range(8)))
    return write


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that are read, the traces that are tokenized and the prompts measured."""
    counts = Counter()

    def count(module, name, kind):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: counts.update([kind]) or function(*a))

    count(problems, "read_problem", "read")
    count(tokenization, "training_trace", "tokenized")
    count(context, "prompt_fault", "prompts")
    return counts
