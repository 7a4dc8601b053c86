"""The public trainers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from forkwise import GRPOTrainer, Reasoner, SFTTrainer, UserError
from forkwise.data.problems import Problem
from forkwise.models.metadata import read_metadata
from forkwise.rl.train import train_stage
from tests.rl.conftest import FORKED, job_in
from tests.rl.test_grpo_controls import weights_of

ROWS = Dataset.from_list([{"prompt": "q", "answer": "3", "text": FORKED}] * 4)
PROMPTS = Dataset.from_list([{"prompt": "q", "wanted": "3"}, {"prompt": "r", "wanted": "work"}])
QUIET = {"bf16": False, "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}


def sft_args(folder, **more):
    return trl.SFTConfig(str(folder), **QUIET | {"max_steps": 3, "learning_rate": 1e-3} | more)


def grpo_args(folder, **more):
    usual = {
        "max_steps": 2,
        "learning_rate": 1e-3,
        "num_generations": 4,
        "max_completion_length": 48,
    }
    return trl.GRPOConfig(str(folder), **QUIET | usual | more)


def mentions(completions, wanted, **kwargs):
    return [
        float(word in text) + len(text) / 100
        for text, word in zip(completions, wanted, strict=True)
    ]


@pytest.fixture
def base(tmp_path):
    """A model that has no control tags."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(
        models.BPE({t: n for n, t in enumerate(["</s>", *map(chr, range(128))])}, [])
    )
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        tmp_path / "base"
    )
    torch.manual_seed(0)
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    LlamaForCausalLM(LlamaConfig(vocab_size=129, eos_token_id=0, **shape)).save_pretrained(
        tmp_path / "base"
    )
    return tmp_path / "base"


def test_a_model_object_learns_to_fork_in_place_and_stays_a_plain_model(base, tmp_path):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )
    args = sft_args(
        tmp_path / "out", max_steps=80, learning_rate=1e-2, lr_scheduler_type="constant"
    )
    settings = ["threads.max_width=3"]
    sft = SFTTrainer(model, args, train_dataset=ROWS, processing_class=tokenizer, settings=settings)
    assert isinstance(sft, trl.SFTTrainer)
    sft.train()
    ids = torch.tensor([[5, 6, 7]])
    learned = model(ids).logits

    grpo = GRPOTrainer(model, None, grpo_args(tmp_path / "out", learning_rate=0.0, beta=0.1), ROWS)
    grpo.train()
    grpo.save_model()
    assert isinstance(grpo, trl.GRPOTrainer)
    assert grpo.state.log_history[0]["accuracy"] > 0
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, learned)
    assert read_metadata(tmp_path / "out").inference.threads.max_width == 3
    assert Reasoner(tmp_path / "out").generate("q").text == FORKED


def test_grpo_trains_the_weights_that_a_runs_stage_does(taught, tmp_path):
    stage = "{steps: 2, prompts: 2, kl: 0.2, updates: 4, minibatches: 2, clip_high: 0.3}"
    spec = job_in(
        tmp_path, taught, "grpo", f"stages.grpo={stage}", "task.name=math", "task.options={}"
    )
    problems = [Problem("q", "3"), Problem("a longer one", "3")]
    spec = type(spec)(**vars(spec) | {"name": "train", "problems": problems})
    train_stage(spec, lambda *_: None)

    rows = Dataset.from_list([{"prompt": p.question, "answer": p.answer} for p in problems])
    sizes = {"per_device_train_batch_size": 4, "steps_per_generation": 2, "num_iterations": 2}
    more = {"beta": 0.2, "epsilon_high": 0.3, "seed": 0, "lr_scheduler_type": "constant"}
    args = grpo_args(tmp_path / "out", **sizes, **more)
    trainer = GRPOTrainer(taught, args=args, train_dataset=rows, settings=["threads.max_width=4"])
    trainer.train()
    trainer.save_model()
    update = weights_of(spec.out) - weights_of(taught)
    assert (weights_of(tmp_path / "out") - weights_of(spec.out)).norm() < 0.01 * update.norm()


def test_rewards_in_trls_form_see_the_columns_and_need_no_gold(taught, tmp_path):
    async def constant(prompts, **kwargs):
        return [2.0] * len(prompts)

    steps = []

    class Counting(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)

    args = grpo_args(tmp_path, max_steps=-1, num_train_epochs=2, reward_weights=[1, 0.5])
    trainer = GRPOTrainer(taught, [mentions, constant], args, PROMPTS, callbacks=[Counting()])
    trainer.train()
    first = trainer.state.log_history[0]
    assert steps == [1, 2]
    assert first["reward"] == pytest.approx(first["reward/mentions"] + 1)
    assert first["grad_norm"] > 0
    assert "accuracy" not in first


def test_validation_and_a_resume_change_no_weight(taught, tmp_path):
    def train(name, resume=None, **more):
        args = sft_args(tmp_path / name, max_steps=4, weight_decay=0.1, **more)
        trainer = SFTTrainer(taught, args, train_dataset=ROWS, eval_dataset=ROWS)
        trainer.train(resume)
        trainer.save_model()
        return weights_of(tmp_path / name), trainer.state.log_history

    plain, _ = train("plain")
    watched, history = train(
        "watched", eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2
    )
    resumed, _ = train("resumed", str(tmp_path / "watched/checkpoint-2"))
    answer = Reasoner(tmp_path / "watched").generate("q")
    assert [row["step"] for row in history if "eval_accuracy" in row] == [2, 4]
    assert history[-2]["eval_critical_path"] == answer.critical_path
    assert torch.equal(plain, watched)
    assert torch.equal(plain, resumed)


def test_the_epoch_strategies_follow_the_data(taught, tmp_path):
    each = dict.fromkeys(["save_strategy", "eval_strategy", "logging_strategy"], "epoch")
    args = sft_args(tmp_path, max_steps=-1, per_device_train_batch_size=2, **each)
    rows = ROWS.select(range(3))
    trainer = SFTTrainer(taught, args, train_dataset=rows, eval_dataset=rows.select([0]))
    trainer.train()
    ends, history = [2, 3, 5], trainer.state.log_history  # of three epochs, at 1.5 steps each
    assert sorted(tmp_path.glob("checkpoint-*")) == [tmp_path / f"checkpoint-{n}" for n in ends]
    assert [row["step"] for row in history if "eval_accuracy" in row] == ends
    assert [int(row["epoch"]) for row in history if "loss" in row] == [1, 2, 3]


def test_the_model_and_not_the_given_tokenizer_decides_which_tags_are_new(base, tmp_path):
    def trainer(model, tokenizer):
        args = sft_args(tmp_path / "out")
        return SFTTrainer(model, args, train_dataset=ROWS, processing_class=tokenizer)

    def table(trainer):
        return trainer.model.get_input_embeddings().weight.detach().clone()

    tokenizer = AutoTokenizer.from_pretrained(base)
    first = trainer(base, tokenizer)
    assert torch.equal(table(trainer(base, tokenizer)), table(first))  # it has the tags by now

    first = trainer(base, None)
    first.train()
    first.save_model()
    learned = table(first)
    for model in (tmp_path / "out", first.model):
        later = trainer(model, untagged := AutoTokenizer.from_pretrained(base))
        assert later.processing_class is untagged
        assert torch.equal(table(later), learned)


def test_a_limit_that_is_set_in_a_mapping_is_not_fitted(taught, tmp_path):
    settings = ["threads={max_tokens: 5}"]
    with pytest.raises(UserError, match="max_tokens=5 tokens, so most answers would be cut short"):
        SFTTrainer(taught, sft_args(tmp_path), train_dataset=ROWS, settings=settings)


def test_usual_arguments_that_ask_for_nothing_else_are_taken(taught, tmp_path):
    usual = {"ddp_timeout": 9999, "activation_checkpointing_kwargs": {"use_reentrant": False}}
    args = sft_args(tmp_path, assistant_only_loss=True, shuffle_dataset=True, **usual)
    assert SFTTrainer(taught, args, train_dataset=ROWS).args.max_steps == 3
    sizes = ["num_generations", "per_device_train_batch_size", "per_device_eval_batch_size"]
    args = grpo_args(tmp_path, eval_strategy="steps", **dict.fromkeys(sizes, 16))
    assert GRPOTrainer(taught, None, args, ROWS, ROWS).num_generations == 16


def test_a_model_that_is_spread_over_devices_is_refused(taught, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(taught)
    model.model.layers[0].to("meta")  # as a `device_map` leaves a layer that it has offloaded
    with pytest.raises(UserError, match="spread over devices"):
        SFTTrainer(model, sft_args(tmp_path), train_dataset=ROWS)


def test_lora_is_folded_into_the_saved_model(taught, tmp_path):
    trainer = SFTTrainer(taught, sft_args(tmp_path), train_dataset=ROWS, settings=["lora.rank=2"])
    trainer.train()
    trainer.save_model()
    ids = torch.tensor([[5, 6, 7]])
    saved, before = (
        AutoModelForCausalLM.from_pretrained(f)(ids).logits for f in (tmp_path, taught)
    )
    assert torch.allclose(trainer.model(ids).logits, saved, atol=1e-4)
    assert not torch.allclose(before, saved, atol=1e-3)
    with pytest.raises(UserError, match="has an adapter"):
        GRPOTrainer(trainer.model, None, grpo_args(tmp_path), ROWS)


@pytest.mark.parametrize(
    ("arguments", "more", "message"),
    [
        ({"top_p": 0.9, "loss_type": "cispo"}, {}, "cannot follow top_p=0.9, loss_type='cispo'"),
        ({"use_vllm": True}, {}, "use_vllm=True"),
        ({"reward_weights": [1, 2]}, {"reward_funcs": mentions}, "one finite weight for each"),
        ({}, {"reward_funcs": "a/reward-model"}, "must be a function"),
        ({}, {"settings": ["threads.max_widht=2"]}, "threads.max_width"),
        ({}, {"settings": ["sharding.zero=3"]}, "start the script with torchrun"),
        ({}, {"train_dataset": PROMPTS}, "answer"),
        ({}, {"train_dataset": [{"prompt": "q"}]}, "must be a datasets.Dataset"),
    ],
)
def test_what_would_be_ignored_is_refused(taught, tmp_path, arguments, more, message):
    with pytest.raises(UserError, match=message):
        GRPOTrainer(taught, args=grpo_args(tmp_path, **arguments), **{"train_dataset": ROWS} | more)


SCRIPT = """
import os, sys
from tests.rl.test_public_trainers import *
ranks = int(os.environ.get("WORLD_SIZE", 1))
args = grpo_args(sys.argv[2], beta=0.1, per_device_train_batch_size=8 // ranks, use_cpu=True)
trainer = GRPOTrainer(sys.argv[1], mentions, args, PROMPTS, settings=sys.argv[3:])
trainer.train()
with pytest.raises(UserError, match="trains once"):
    trainer.train()
trainer.save_model()
"""


@pytest.mark.slow
def test_under_torchrun_two_zero3_ranks_train_as_one_process_does(taught, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    root = Path(__file__).parents[2]
    env = os.environ | {
        "PYTHONPATH": f"{root}:{os.environ.get('PYTHONPATH', '')}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run(
        [*launcher, script, taught, tmp_path / "two", "sharding.zero=3"], check=True, env=env
    )
    trainer = GRPOTrainer(taught, mentions, grpo_args(tmp_path / "one", beta=0.1), PROMPTS)
    trainer.train()
    trainer.save_model()
    one, two = weights_of(tmp_path / "one"), weights_of(tmp_path / "two")
    assert (two - one).norm() < 0.02 * (one - weights_of(taught)).norm()
