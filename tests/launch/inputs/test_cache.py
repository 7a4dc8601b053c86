"""What a run computes from its data is computed once, and is never stale."""

import pickle
import shutil
import sys
from pathlib import Path

import datasets
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from forkwise.configs.load import load_config
from forkwise.data import parallel
from forkwise.data.tokenization import training_trace
from forkwise.launch.inputs import snapshot, tokens
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.stages import train
from tests.commands import read_rows, stop_at
from tests.launch.folders import contents, copy, cut, flip, state
from tests.launch.inputs.conftest import row

RUN, FOLDER = ("run", "recipe.yaml"), Path("run")
GRPO = "stages.rl={kind: grpo, steps: 2, prompts: 2, rollouts: 2}"
TASK = """
import os, threading
from pathlib import Path
from rules import WORD

class Task:
    def __init__(self):
        self.lock = threading.Lock()  # it does not pickle

    def trace(self, problem, rng, limits):
        return f"{WORD} {rng.randrange(1000)} is {rng.choice('5556')}"

    def is_correct(self, response, problem):
        Path(f"judged-by-{os.getpid()}").touch()
        return response.endswith(problem.answer)
"""


@pytest.fixture
def pause(write, forkwise, monkeypatch):
    """Runs up to a step of a stage, or resumes up to it, and returns what the run said."""

    def pause(step, *settings, stage="sft"):
        with monkeypatch.context() as patch:
            stop_at(patch, FOLDER, stage, step)
            result = forkwise(*RUN, *settings)
        assert result.code == 75, result.err
        return result.err

    return pause


@pytest.fixture
def specs(monkeypatch):
    """Each stage's spec as a rank would get it, with the data that it then holds."""
    seen, train_on_ranks = [], train.train_on_ranks

    def spy(spec, *others):
        copied = pickle.loads(sent := pickle.dumps(spec))
        seen.append((len(sent), [*copied.traces, *copied.problems]))
        return train_on_ranks(spec, *others)

    monkeypatch.setattr(train, "train_on_ranks", spy)
    return seen


@pytest.fixture
def own_task(write, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("task.py").write_text(TASK)

    def with_word(word):
        Path("rules.py").write_text(f"WORD = {word!r}")
        sys.modules.pop("rules", None)
        return "task.name=task.py:Task"

    write({"question": f"Word {number}?", "answer": "5"} for number in range(200))
    yield with_word
    sys.modules.pop("rules", None)


def warnings(said):
    return [line for line in said.splitlines() if line.startswith(("warning:", "sft:"))]


def test_a_resume_reads_and_tokenizes_nothing_and_says_the_same(write, pause, work, specs):
    odd = [row("x"), row(1) | {"answer": "6"}, row(2, "z" * 600), row("z" * 600)]
    write([*map(row, range(200)), *odd])
    settings = GRPO, "retention.prose={text: prose}"
    first = pause(1, *settings)
    assert (work["read"], work["tokenized"]) == (205, 202)
    work.clear()
    again = pause(2, *settings, "stages.sft.micro_tokens=99", "run.checkpoint_minutes=3")
    assert work == {}
    assert len(warnings(again)) == 5
    assert set(warnings(again)) <= set(warnings(first))
    pause(1, *settings, stage="rl")
    assert not (FOLDER / "cache/sft-tokens").exists()
    work.clear()
    pause(2, *settings, stage="rl")
    assert work == {}

    assert max(size for size, _ in specs) < 4000
    (_, traces), *_, (_, problems) = specs
    inputs = gather_inputs(config := load_config("recipe.yaml", []), {})
    vocabulary = inputs.tokenizer().vocabulary
    assert traces == [
        training_trace(p, vocabulary, config.threads) for p in inputs.train["sft"][:200]
    ]
    assert [problem.question for problem in problems[199:]] == ["Word 199?", "Word 1?", "Word 2?"]


def test_a_damaged_moved_or_deleted_cache_gives_the_same_traces(pause, work, specs):
    def files():
        return sorted(path for path in (FOLDER / "cache").rglob("*") if path.is_file())

    steps = "stages.sft.steps=9"
    pause(1, steps)
    copy(FOLDER.rename("moved"), FOLDER)
    work.clear()
    pause(2, steps)
    assert work == {}
    spoiled = {}
    for step, damage in enumerate((cut, flip), 3):
        for path in set(files()) - spoiled.keys():
            damage(path)
            spoiled[path] = path.read_bytes()
        assert "traces.arrow is damaged, and is made again" in pause(step, steps)
        assert {path: path.read_bytes() for path in spoiled} == spoiled
    shutil.rmtree(FOLDER / "cache")
    pause(5, steps)
    assert work["tokenized"] == 3 * 8
    assert [data for _, data in specs] == [specs[0][1]] * 5


def test_changed_problems_are_refused_and_other_changes_to_a_file_are_read(
    write, pause, forkwise, work, monkeypatch
):
    pause(1)
    before = state(FOLDER)
    for name, rows in {"train": [*map(row, range(1, 9))], "test": [row("y")]}.items():
        original = (file := Path(f"{name}.jsonl")).read_bytes()
        write(rows, name)
        assert "the problems of sft" in forkwise(*RUN).err
        file.write_bytes(original)
    assert state(FOLDER) == before
    write([*map(row, range(8)), {"question": "Broken?"}])
    work.clear()
    assert "1 of 9 rows are left out" in pause(2)
    assert work == {"read": 10}
    for module in (snapshot, tokens):
        monkeypatch.setattr(module, "code_digest", lambda: "of another release")
    pause(3)
    assert work == {"read": 20, "tokenized": 8}


def test_a_change_in_what_a_users_task_imports_is_noticed(own_task, pause, forkwise, work):
    pause(1, own_task("one"))
    work.clear()
    pause(2, own_task("one"))
    assert work["tokenized"] == 0
    assert "the problems of sft" in forkwise(*RUN, own_task("two")).err


def test_tokens_are_reused_only_for_the_same_tokenizer_template_and_rules(
    write, forkwise, work, base
):
    def tokenized(*settings):
        work.clear()
        assert forkwise("synth", "recipe.yaml", "model.name=./copy", *settings).code == 0
        return work["tokenized"]

    tokenizer = AutoTokenizer.from_pretrained(copy(base, Path("copy")))
    assert [tokenized(), tokenized("threads.max_tokens=50", "stages.sft.steps=5")] == [8, 0]
    for setting in ("template.enable_thinking=false", "threads.join=full"):
        assert [tokenized(setting), tokenized()] == [8, 8]
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained("copy")
    assert tokenized() == 8
    assert len(list(FOLDER.glob("cache/*/*"))) == 1


def test_a_run_that_is_refused_after_tokenizing_leaves_nothing(write, forkwise, work, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert forkwise(*RUN, "run.dir=runs/new", "threads.max_tokens=2").code == 2
    assert (work["tokenized"], sorted(tmp_path.rglob("*"))) == (8, before)


@pytest.mark.slow
def test_workers_give_the_traces_and_tokens_of_one_process(own_task, forkwise, monkeypatch):
    def synth(folder):
        result = forkwise(
            *("synth", "recipe.yaml", own_task("one"), f"run.dir={folder}"),
            "stages.sft.keep_sequential=0.5",
        )
        assert result.code == 0, result.err
        stored = contents(Path(folder, "cache")).values()
        return warnings(result.err), read_rows(Path(folder, "traces/sft.jsonl")), list(stored)

    alone = synth("alone")
    monkeypatch.setattr(parallel, "_workers_for", lambda *_: 2)
    assert synth("together") == alone
    assert "with a wrong answer" in alone[0][0]
    assert len(list(Path().glob("judged-by-*"))) > 1


@pytest.mark.parametrize("source", ["shards", "shards/*.jsonl", "saved", "owner/name:train"])
def test_a_change_in_any_kind_of_source_is_noticed(write, monkeypatch, source):
    def save(last):
        write([row(0)], "shards/0")
        write([row(last)], "shards/1")
        datasets.Dataset.from_list([row(0), row(last)]).save_to_disk("saved")

    def stored():
        return snapshot.Snapshot(config).load()

    Path("shards").mkdir()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.load_from_disk("saved"))
    save(1)
    config = load_config("recipe.yaml", [f"task.train={source}"])
    gather_inputs(config, {}).store(training=True)
    assert [problem.question for problem in stored().train["sft"]] == ["Word 0?", "Word 1?"]
    save(2)
    assert stored() is None


def test_a_new_models_tokens_outlast_the_saving_of_its_tokenizer(pause, work):
    scratch = "model={name: null, scratch: {layers: 1, width: 16, heads: 2, mlp: 16}}"
    pause(1, scratch)
    pause(2, scratch)
    assert work == {"read": 9, "tokenized": 8}
