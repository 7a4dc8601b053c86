"""With nothing to protect, or no data, a merge returns the stage as it was. A cap binds others."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from forkwise.configs.load import load_config
from forkwise.errors import UserError
from forkwise.merge import embeddings as tables
from forkwise.models.metadata import ModelMetadata, write_metadata
from tests.commands import read_stages
from tests.merge.models import WORDS, save, save_chain, stored, tiny, trained
from tests.merge.test_adapters import adapter, same_output

SHORT = ["wandb.mode=disabled", "eval.problems=4", "stages.sft.steps=6", "stages.grpo.steps=1"]


def assert_same_model(merged, stage):
    """Equal weights, config, tokenizer, template, stop tokens and settings give equal answers."""
    assert_close(stored(merged), stored(stage), rtol=0, atol=0)
    for path in stage.iterdir():
        if path.suffix in (".json", ".jinja") and not path.name.startswith("."):
            assert (merged / path.name).read_bytes() == path.read_bytes(), path.name


def assert_every_stage_is_kept(run):
    for name in ("sft", "grpo"):
        assert_same_model(run / f"stages/{name}-merged/model", run / f"stages/{name}/model")
    assert_same_model(run / "model", run / "stages/grpo/model")


def test_a_run_from_random_weights_keeps_every_stage(smoke):
    assert_every_stage_is_kept(smoke)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_the_sum_keeps_every_stage_of_a_trained_model(smoke, tmp_path, forkwise, rank):
    settings = [f"run.dir={tmp_path}", f"model.name={smoke / 'model'}", f"lora.rank={rank}"]
    result = forkwise("run", "smoke", *settings, *SHORT, "merge.method=sum")
    assert result.code == 0, result.err
    assert_every_stage_is_kept(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stages", [1, 2])
def test_the_command_returns_the_last_stage(tmp_path, forkwise, dtype, stages):
    model = tiny(tie_word_embeddings=True).to(dtype)
    chain = [save(model, tmp_path / "base", WORDS)]
    for seed in range(stages):
        model = trained(model, seed, rows=21)
        chain.append(save(model, tmp_path / f"stage{seed}", [*WORDS, "<spawn>"]))
    (chain[-1] / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    (chain[-1] / "chat_template.jinja").write_text("{{ messages }}")
    write_metadata(chain[-1], ModelMetadata(tasks={"math": {}}))
    result = forkwise("merge", *chain, "--out", tmp_path / "out")
    assert result.code == 0, result.err
    assert "With no --data, the merge is the plain `sum`" in result.err
    assert_same_model(tmp_path / "out", chain[-1])


def test_the_command_returns_what_an_adapter_computes(tmp_path, forkwise):
    base = save(model := tiny(), tmp_path / "base")
    adapted = adapter(model, tmp_path / "lora", base)
    assert forkwise("merge", base, tmp_path / "lora", "--out", tmp_path / "out").code == 0
    same_output(tmp_path / "out", adapted)


def test_an_adapters_template_in_the_older_format_beats_the_bases(tmp_path, forkwise):
    base, lora = save(model := tiny(), tmp_path / "base", WORDS), tmp_path / "lora"
    (base / "chat_template.jinja").write_text("the base's")
    adapter(model, lora, base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "the stage's"
    tokenizer.save_pretrained(lora, save_jinja_files=False)
    assert not (lora / "chat_template.jinja").exists()
    assert forkwise("merge", base, lora, "--out", tmp_path / "out").code == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "the stage's"


@pytest.mark.parametrize("method", ["gcwm-protect", "gcwm"])
def test_the_cap_holds_in_every_matrix(tmp_path, forkwise, monkeypatch, method):
    monkeypatch.setattr(tables, "_CHUNK", 7 * 16)
    chain, cap = save_chain(tiny(), tmp_path, [0.002, 0.002]), 0.01
    for name, options in {"free": [], "capped": ["--max-correction", cap]}.items():
        result = forkwise("merge", *chain, "--out", tmp_path / name, "--method", method, *options)
        assert result.code == 0, result.err
    base, last, free, capped = (stored(tmp_path / n) for n in ("base", "stage2", "free", "capped"))
    changed = [key for key in last if not torch.equal(free[key], last[key])]
    assert len(changed) == 7 + (method == "gcwm-protect")
    for key in changed:
        correction = free[key] - last[key]
        share = cap * (last[key] - base[key]).norm() / correction.norm()
        assert share < 1
        assert_close(capped[key], last[key] + share * correction, rtol=0, atol=1e-7)
    report = json.loads((tmp_path / "capped/conflicts.json").read_text())
    for row in report["rows"]:
        added = capped[row["matrix"]] - last[row["matrix"]]
        assert row["correction"] == pytest.approx(float(added.norm()), rel=1e-3)


def test_a_run_applies_the_cap(smoke, tmp_path, forkwise):
    settings = [f"run.dir={tmp_path}", f"model.name={smoke / 'model'}", *SHORT]
    result = forkwise("run", "smoke", *settings, "merge={method: gcwm, max_correction: 0.001}")
    assert result.code == 0, result.err
    assert read_stages(tmp_path)[3]["merge"]["correction"] == pytest.approx(0.001, rel=0.02)


@pytest.mark.parametrize("value", ["-1", "none", "true", ".inf", ".nan", "[1]"])
def test_a_bad_cap_is_named(value):
    with pytest.raises(UserError, match=r"merge\.max_correction must be auto, null or a number"):
        load_config("smoke", [f"merge.max_correction={value}"])
