"""An export refuses a changed model, and never a sound one for its rounding."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from forkwise import Reasoner, UserError
from forkwise.configs.schema import Config, Engine, InferenceConfig, Threads
from forkwise.data.problems import Problem
from forkwise.data.rollout import Rollout
from forkwise.data.trace import total_tokens
from forkwise.evals.likelihood import greedy_gaps
from forkwise.launch.export import files
from forkwise.launch.export.check import check_reload
from forkwise.models.init import new_tokenizer
from forkwise.models.metadata import ModelMetadata, write_metadata
from forkwise.report.record import RunRecord, StageRecord
from tests.commands import read_rows
from tests.support import plain_model

LAST = "stages/grpo-merged"


def scale(model, factor):
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= factor
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
def test_long_answers_in_bfloat16_pass_until_the_weights_change(tmp_path):
    threads, tokenizer = Threads(max_tokens=1200), new_tokenizer(["12 add"])
    model = plain_model("llama", max_position_embeddings=2048)
    with torch.no_grad():
        model.lm_head.weight *= 4  # logits as large as a pretrained model's
        model.lm_head.weight[tokenizer.eos_token_id] = 0  # so that it never ends
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    write_metadata(tmp_path, ModelMetadata(InferenceConfig(threads)))
    reasoner = Reasoner(tmp_path, "engine.dtype=bfloat16")
    responses = reasoner.generate_batch([f"add {number}" for number in range(8)])
    rows = [Rollout(Problem(r.question, ""), r, False) for r in responses]
    assert {response.total_tokens for response in responses} == {1200}

    def check(dtype):
        config = Config(threads=threads, engine=Engine(dtype))
        stage = StageRecord({"eval": {}}, rows, [], [], rows)
        check_reload(tmp_path, RunRecord("run", config, [stage], {}), "float32", tmp_path)

    check("bfloat16")
    check("float32")  # as on another machine
    scale(tmp_path, 0.5)
    with pytest.raises(UserError, match="would not choose"):
        check("bfloat16")


def test_the_beginning_of_a_forked_answer_is_scored_as_in_the_whole(smoke):
    reasoner = Reasoner(smoke / "model")
    questions = [row["question"] for row in read_rows(smoke / LAST / "rollouts.jsonl")]
    responses = reasoner.generate_batch(questions, temperature=1.0)
    trace = next(r.trace for r in responses if r.widths and r.status == "complete")
    whole = greedy_gaps(reasoner, [trace], 10**6)
    assert len(whole) == total_tokens(trace.root)
    assert max(whole) > 0
    for tokens in range(1, len(whole)):
        assert greedy_gaps(reasoner, [trace], tokens) == pytest.approx(whole[:tokens], abs=1e-3)


def test_a_change_that_alters_no_answer_is_refused(run, forkwise):
    scale(run / "model", 1.0001)
    result = forkwise("export", run)
    assert (result.code, "model.safetensors" in result.err) == (2, True)
    assert not (run / "export").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "forkwise.json", "tokenizer.json"])
def test_a_changed_model_is_refused_with_no_copy_to_compare_it_to(run, forkwise, name):
    shutil.rmtree(run / LAST / "model")
    if name == "model.safetensors":
        scale(run / "model", -1)
    else:
        stored = json.loads((path := run / "model" / name).read_text())
        if name == "forkwise.json":
            stored["threads"]["max_tokens"] = 5
        else:
            words = stored["model"]["vocab"]
            words[" A"], words[" B"] = words[" B"], words[" A"]
        path.write_text(json.dumps(stored))
    result = forkwise("export", run)
    assert (result.code, "gives other answers" in result.err) == (2, True)


def test_a_sampled_evaluation_is_no_reference(smoke, tmp_path, forkwise, monkeypatch):
    settings = [f"run.dir={tmp_path}", f"run.reuse={smoke}", "wandb.mode=disabled"]
    assert forkwise("run", "smoke", *settings, "eval.temperature=2").code == 0
    assert forkwise("export", tmp_path).code == 0
    monkeypatch.setattr(files, "remove_private_values", lambda copy: scale(copy, -1))
    assert "would not choose" in forkwise("export", tmp_path).err


def test_a_stage_that_was_cut_short_does_not_stop_the_export(run, forkwise):
    (run / LAST / "model/model.safetensors").write_bytes(b"")
    assert forkwise("export", run).code == 0
