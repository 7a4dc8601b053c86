"""An export tells nothing of the user's machine or files."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from forkwise.launch.export.hub import lineage
from forkwise.launch.export.privacy import remove_private_values
from forkwise.models.metadata import ModelMetadata, read_metadata, write_metadata
from tests.commands import call, read_rows

TASK = """
from forkwise.tasks.builtin.powers import Powers

class Own(Powers):
    def __init__(self, table, mirrors, level):
        super().__init__(terms=[2, 3], heavy=[2, 3])
"""


@pytest.fixture(scope="module")
def private(smoke, tmp_path_factory):
    """The export of a run in which every path, address and row has the word "secret"."""
    home = tmp_path_factory.mktemp("secret-home")
    base = shutil.copytree(smoke / "model", home / "secret-base")
    for name, left in {
        "config.json": {"_name_or_path": str(base), "teacher": {"at": "http://secret-host:80/v1"}},
        "tokenizer_config.json": {"name_or_path": "secret-base", "trained_on": [f"{home}/a.txt"]},
        "generation_config.json": {"cache_dir": "secret-cache"},
    }.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | left))
    (base / "README.md").write_text(f"---\nbase_model: {home}/older\nlicense: mit\n---\n")
    rows = [row | {"system": "A secret."} for row in read_rows(smoke / "traces/sft.jsonl")[:120]]
    (train := home / "secret-rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (home / "own.py").write_text(TASK)
    options = {"table": str(train), "mirrors": ["http://secret-host"], "level": [2, 3]}
    settings = [f"run.dir={home}/secret-run", f"model.name={base}", f"task.train={train}"]
    settings += [f"task.name={home}/own.py:Own", f"task.options={json.dumps(options)}"]
    settings += ["stages.sft.steps=2", "stages.grpo.steps=1", "eval.problems=3"]
    assert call("run", "smoke", *settings, "wandb.mode=disabled", "export.gguf=true") == 0
    return home / "secret-run/export"


def test_no_file_has_a_path_an_address_or_a_row(private):
    questions = [row["question"] for row in read_rows(private.parents[1] / "secret-rows.jsonl")]
    files = {path.name: path.read_bytes() for path in private.iterdir()}
    assert files.keys() >= {"README.md", "model.gguf", "forkwise.json", "tokenizer_config.json"}
    for text in ("secret", str(private.parents[2]), *questions):
        assert [name for name, held in files.items() if text.encode() in held] == [], text


def test_what_is_not_private_stays(private):
    assert read_metadata(private).tasks["own.py:Own"] == {"level": [2, 3]}
    assert "table" in read_metadata(private.parent / "model").tasks["own.py:Own"]
    card = ModelCard.load(private / "README.md")
    assert card.data.license == "mit"
    assert re.search(r"problems of private data \(3 of \d+\)", card.text)
    assert card.data.eval_results[0].dataset_type == "forkwise-private-data"
    assert "truncation_rate" in [result.metric_type for result in card.data.eval_results]


@pytest.mark.parametrize(
    ("task", "search", "stays"),
    [("countdown", "meet", True), ("countdown", "secret", False), ("own.py:Own", "meet", False)],
)
def test_text_stays_only_if_it_is_a_choice_of_a_built_in_task(task, search, stays, tmp_path):
    write_metadata(tmp_path, ModelMetadata(tasks={task: {"search": search}}))
    remove_private_values(tmp_path)
    assert read_metadata(tmp_path).tasks[task] == ({"search": search} if stays else {})


def test_the_snippets_run_in_the_folder_wherever_it_is(private, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(private, tmp_path / "moved"))
    ours, plain = re.findall("```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    exec(ours, scope := {})
    capsys.readouterr()
    exec(plain, {})
    assert capsys.readouterr().out.startswith(scope["response"].text[:5])


def test_a_relative_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert lineage("models/secret-base") == {}


def test_the_manual_binds_every_vllm_server_to_loopback():
    root = Path(__file__).parents[3]
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("configs/recipes/*.yaml")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.findall(r"vllm[ -]serve.*", text)
    assert commands
    assert [command for command in commands if "--host 127.0.0.1" not in command] == []
