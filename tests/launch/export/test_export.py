"""Exports, and the real Hub clients against a Hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwise import Reasoner
from tests.commands import Result, read_rows, read_stages
from tests.launch.export.mock_hub import TOKEN, Hub, HubHandler, Repo
from tests.servers import listening

ROOT = Path(__file__).parents[3]
SHORT = ["stages.sft.steps=2", "stages.grpo.steps=1", "eval.problems=2", "eval.subset=first"]


@pytest.fixture
def hub():
    with listening(HubHandler, Hub()) as state:
        yield state


@pytest.fixture
def python(hub, tmp_path):
    """A new process, since the clients read the Hub's address when they are imported."""

    def run(*arguments, token=TOKEN):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_TOKEN": token,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert token not in done.stdout + done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    return run


def snippets(card):
    return re.findall("```python\n(.*?)```", card, re.DOTALL)


@pytest.mark.slow
def test_an_upload_is_private_can_be_tried_again_and_its_snippets_spawn(run, hub, python):
    hub.refuses_commits = True
    failed = python("-m", "forkwise", "export", run, "--repo", "me/sums", "--license", "mit")
    assert (failed.code, "storage is full" in failed.err) == (2, True)
    hub.refuses_commits = False
    (repo := hub.repos["me/sums"]).files |= {
        "model-00001-of-00002.safetensors": b"old",
        "model-Q4.gguf": b"mine",
    }

    again = python("-m", *failed.err.partition("To try again: ")[2].split())

    assert again.code == 0, again.err
    assert repo.private
    assert repo.files == {p.name: p.read_bytes() for p in (run / "export").iterdir()} | {
        "model-Q4.gguf": b"mine"
    }
    card = ModelCard(text := repo.files["README.md"].decode())
    measured = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert measured["critical_path"] == pytest.approx(
        read_stages(run)[-1]["eval"]["critical_path"], abs=1e-4
    )
    assert card.data.license == "mit"
    assert str(run.parent) not in text
    shutil.rmtree(run)
    shown = re.search("```text\n(.*?)\n```", text, re.DOTALL)[1]
    assert "<thread>" in shown
    ours, plain = snippets(text)
    assert python("-c", ours).out.startswith(shown + "\n")
    assert (
        python("-c", f"import sys; sys.modules['forkwise'] = None\n{plain}").out == f"{shown}</s>\n"
    )


@pytest.mark.parametrize(
    ("repo", "token", "cause"),
    [
        ("me/new", "hf_" + "wrong" * 6, "401"),
        ("them/new", TOKEN, "you may not create that"),
        ("them/old", TOKEN, "403"),
        ("me/old", TOKEN, "me/old is public"),
    ],
    ids=["token", "owner", "rights", "public"],
)
def test_a_run_that_cannot_push_does_not_start(hub, python, tmp_path, repo, token, cause):
    hub.repos |= {"me/old": Repo(), "them/old": Repo()}
    result = python("-m", "forkwise", "run", "smoke", f"export.repo={repo}", token=token)
    assert (result.code, cause in result.err, "Traceback" in result.err) == (2, True, False)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_run_from_the_hubs_model_and_dataset_goes_back_to_it(smoke, hub, python, tmp_path):
    files = {path.name: path.read_bytes() for path in (smoke / "model").glob("*.*")}
    licence = b"---\nlicense: other\nlicense_name: own-terms\nlicense_link: LICENSE\n---\n"
    rows = (smoke / "traces" / "sft.jsonl").read_bytes().splitlines(keepends=True)
    splits = {"train.jsonl": b"".join(rows[:20]), "test.jsonl": b"".join(rows[20:24])}
    # Their main branches are empty, so whatever forgets the revision fails.
    hub.repos["them/base"] = Repo(tags={"v1": Repo(files | {"README.md": licence})})
    hub.repos["them/sums"] = Repo(tags={"v2": Repo(splits)})
    unsplit = python("-m", "forkwise", "inspect", "them/sums@v2")
    assert (unsplit.code, "name them/sums@v2:train or them/sums@v2:" in unsplit.err) == (2, True)

    data = ["task.train=them/sums@v2:train", "task.test=them/sums@v2:default:test"]
    export = ["export.repo=me/next", "export.public=true"]
    result = python(
        "-m", "forkwise", "run", "smoke", "model.name=them/base@v1", *data, *export, *SHORT
    )

    assert result.code == 0, result.err
    tested = read_rows(tmp_path / "runs/smoke/stages/sft/rollouts.jsonl")
    assert [row["question"] for row in tested] == [
        json.loads(row)["question"] for row in rows[20:22]
    ]
    assert not hub.repos["me/next"].private
    found = ModelCard(hub.repos["me/next"].files["README.md"].decode()).data
    assert (found.base_model, found.license, found.license_name) == (
        "them/base",
        "other",
        "own-terms",
    )
    dataset = {"type": "them/sums", "config": "default", "split": "test", "revision": "v2"}
    assert {key: getattr(found.eval_results[0], f"dataset_{key}") for key in dataset} == dataset
    assert found.license_link.endswith("them/base/blob/v1/LICENSE")
    stored = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert not [path for path in stored if TOKEN.encode() in path.read_bytes()]


REVISIONS = """
import sys
from forkwise.models.metadata import read_metadata
from tests.commands import call

assert read_metadata("them/base@v1").tasks
assert call("eval", "them/base@v1", "powers", "--limit", 2, "--baseline", "them/base@v2") == 0
assert call("merge", "them/base@v1", f"them/base@{sys.argv[1]}", "--out", "merged") == 0
assert call("generate", "them/base@v3", "What is 2^2?") == 2
"""


@pytest.mark.slow
def test_other_commands_take_a_tag_or_a_commit(smoke, hub, python):
    old, new = (
        Repo({path.name: path.read_bytes() for path in (smoke / name).glob("*.*")})
        for name in ("stages/sft/model", "model")
    )
    hub.repos["them/base"] = Repo(tags={"v1": old, "v2": new})
    result = python("-c", f"import sys; sys.path.append({str(ROOT)!r}){REVISIONS}", new.commit())
    assert result.code == 0, result.err
    assert "cannot load the model 'them/base@v3'" in result.err


def test_a_model_that_has_changed_is_not_exported(run, forkwise):
    assert forkwise("export", run).code == 0
    good = (run / "export/model.safetensors").read_bytes()
    weights = load_file(run / "model/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= -1
    save_file(weights, run / "model/model.safetensors", {"format": "pt"})
    result = forkwise("export", run)
    assert (result.code, "gives other answers" in result.err) == (2, True)
    assert (run / "export/model.safetensors").read_bytes() == good


def test_a_file_that_the_user_put_into_the_export_is_not_lost(run, forkwise):
    (run / "export").mkdir()
    (mine := run / "export/model-q4.gguf").write_text("mine")
    assert forkwise("export", run).code == 0
    assert mine.read_text() == "mine"


def test_an_unfinished_run_is_not_exported(run, forkwise):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"stages": summary["stages"][:2]}))
    assert "no final model yet" in forkwise("export", run).err


@pytest.mark.slow
@pytest.mark.parametrize("rules", [{}, {"context": "isolated"}, {"join": "full"}], ids=str)
def test_the_cards_own_runtime_writes_what_the_engine_does(tmp_path, forkwise, monkeypatch, rules):
    settings = [f"threads.{key}={value}" for key, value in rules.items()]
    settings += ["stages.sft.spawn_share=1", "stages.grpo.steps=1", "wandb.mode=disabled"]
    assert forkwise("run", "smoke", f"run.dir={tmp_path}", *settings).code == 0
    assert forkwise("export", tmp_path).code == 0
    monkeypatch.chdir(tmp_path / "export")
    exec(snippets((tmp_path / "export/README.md").read_text())[1], scope := {})
    reasoner = Reasoner(tmp_path / "export")
    rows = read_rows(tmp_path / "stages/grpo-merged/rollouts.jsonl")
    complete = [row for row in rows if row["status"] == "complete" and row["widths"]]
    assert len(complete) > 8
    for row in complete:
        scope["prompt"] = list(reasoner.vocabulary.prompt(row["question"]))
        text, _, clock = scope["write"](scope["prompt"])
        assert (text, clock) == (row["text"] + "</s>", row["critical_path"])


def test_stock_generate_stops_on_questions_that_the_model_forks_on(run, forkwise):
    assert forkwise("export", run).code == 0
    tokenizer = AutoTokenizer.from_pretrained(run / "export")
    model = AutoModelForCausalLM.from_pretrained(run / "export")
    rows = [row for row in read_rows(run / "stages/grpo-merged/rollouts.jsonl") if row["widths"]]
    assert rows
    for row in rows:
        chat = [{"role": "user", "content": row["question"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        plain = tokenizer.decode(model.generate(**ids, max_new_tokens=90)[0])
        assert plain.endswith(tokenizer.eos_token)
        assert "<spawn>" not in plain
        forking = model.generate(**ids, max_new_tokens=90, suppress_tokens=None)
        assert "<spawn>" in tokenizer.decode(forking[0])
