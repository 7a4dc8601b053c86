"""The recipes for real jobs, with a tiny model of the same family and a few local problems."""

import json

import pytest
from transformers import AutoModelForCausalLM

from forkwise.data.markup import Branch, spawn
from forkwise.models.init import new_tokenizer
from tests.commands import read_stages
from tests.support import plain_model

SHORT = [
    "stages.sft={steps: 2, batch_size: 4, warmup_steps: 0}",
    "stages.grpo={steps: 1, prompts: 2, rollouts: 2, warmup_steps: 0}",
    *("eval.problems=2", "wandb.mode=disabled"),
]


@pytest.fixture
def run(tmp_path, forkwise):
    def run(recipe, *settings):
        result = forkwise("run", recipe, f"run.dir={tmp_path / 'run'}", *SHORT, *settings)
        assert result.code == 0, result.err
        stages = read_stages(tmp_path / "run")
        assert [stage["kind"] for stage in stages] == ["sft", "merge", "grpo", "merge"]
        assert stages[0]["traces"]["forked"] > 0
        return stages[0]["sharding"], AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")

    return run


def qwen_and_problems(folder, row):
    tokenizer = new_tokenizer([])
    tokenizer.save_pretrained(folder / "qwen")
    plain_model("qwen3", vocab_size=len(tokenizer)).save_pretrained(folder / "qwen")
    (folder / "train.jsonl").write_text("\n".join(json.dumps(row(n)) for n in range(40)))
    return (
        f"model.name={folder / 'qwen'}",
        f"task.train={folder / 'train.jsonl'}",
        "threads.max_tokens=200",
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qwen3-8b", "qwen3-32b"])
def test_qwen3_under_zero3(run, tmp_path, recipe):
    """vLLM's part is in `tests/services`."""

    def row(n):
        text = spawn([Branch("a", "b", "1"), Branch("c", "d", str(n))]) + f"\\boxed{{{n + 1}}}"
        return {"question": f"1+{n}?", "answer": n + 1, "text": text}

    settings = qwen_and_problems(tmp_path, row)
    held, model = run(recipe, *settings, "launch.ranks=2", "vllm={mode: none, url: null}")
    assert held["parameters_held"] == model.num_parameters() / 2


def test_lora(run, tmp_path):
    def row(n):
        return {
            "question": f"{n}?",
            "answer": f"<<1+{n}={n + 1}>>{n + 1}\n<<20*30=600>>600\nDone\n#### {n + 1}",
        }

    held, model = run("lora", *qwen_and_problems(tmp_path, row), "lora.rank=1", "vllm.mode=none")
    assert held["optimizer_held"] < model.num_parameters() / 4


@pytest.mark.slow
def test_countdown(run):
    small = "model.scratch={layers: 1, width: 32, heads: 2, mlp: 64}"
    held, model = run(
        "countdown", small, "launch.ranks=2", "stages.sft.batch_size=8", "vllm.mode=none"
    )
    assert held["optimizer_held"] == pytest.approx(model.num_parameters(), rel=0.01)
