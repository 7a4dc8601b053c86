import inspect
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments
from trl import GRPOTrainer, SFTTrainer

from forkwise.bench.replay import ForcedDecoder, Script
from forkwise.configs.load import load_config
from forkwise.configs.schema import Sharding
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.data.response import build_response
from forkwise.data.rollout import Rollout
from forkwise.data.text import parse
from forkwise.data.trace import Trace, total_tokens
from forkwise.engine.decoder import CacheFull
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.reasoner import Reasoner
from forkwise.launch.distributed.worker import Rendezvous
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import init_distributed
from forkwise.rl.engines.local import LocalRollouts
from forkwise.rl.grpo_loss import GrpoBatch, importance_weights
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.spec import StageSpec
from forkwise.rl.train import build_trainer, train_stage
from forkwise.tasks.builtin.powers import Powers
from tests.rl.conftest import tokenized
from tests.support import plain_policy, vocabulary

WORDS = vocabulary()
FORKED = spawn([Branch(" a", "work", "1"), Branch(" b", "more work", "2")]) + "so 3"
TEXTS = ["3", "x" * 150 + " 3", FORKED, "no 4"]


def job(start, name, problems, **settings):
    overrides = [f"stages.{name}.{key}={value}" for key, value in settings.items()]
    config = load_config("smoke", ["threads.max_tokens=200", *overrides])
    traces = tokenized(problems if name == "sft" else [], config)
    return StageSpec.of(config, name, start, start.parent / "out", traces=traces, problems=problems)


def forcing(trees):
    return lambda *args: ForcedDecoder(*args).follow(map(Script.of, trees))


def first_gradient(trainer):
    found = []

    class Capture(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            found.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters()]))

    trainer.args.max_grad_norm = 0
    trainer.add_callback(Capture())
    trainer.train()
    return found[0]


def gradient_of(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("micro_tokens", [4096, 60, 1])
def test_the_sft_gradient_is_that_of_the_mean_over_sampled_tokens(start, micro_tokens):
    problems = [Problem("q", "3", text=text) for text in TEXTS]
    trainer = build_trainer(
        job(start, "sft", problems, steps=1, batch_size=4, micro_tokens=micro_tokens)
    )

    model = AutoModelForCausalLM.from_pretrained(start)
    tokens = [
        t for text in TEXTS for t in plain_policy(model, WORDS.prompt("q"), parse(text, WORDS))
    ]
    expected = gradient_of(-torch.stack([row[token] for token, row in tokens]).mean(), model)
    assert torch.allclose(first_gradient(trainer), expected, atol=1e-5)


@pytest.mark.parametrize(("micro_tokens", "cap"), [(4096, None), (60, None), (1, None), (60, 0.5)])
def test_the_grpo_gradient_is_the_weighted_policy_gradient_plus_the_exact_kl(
    start, micro_tokens, cap, monkeypatch
):
    monkeypatch.setattr(LocalRollouts, "max_weight", cap)  # which each importance weight reaches
    trees = [parse(text, WORDS) for text in TEXTS]
    settings = {
        "steps": 1,
        "prompts": 1,
        "temperature": 0.7,
        "kl": 0.3,
        "plan_weight": 0,
        "micro_tokens": micro_tokens,
    }
    trainer = build_trainer(job(start, "grpo", [Problem("q", "3")], **settings), forcing(trees))
    model, reference = (AutoModelForCausalLM.from_pretrained(start) for _ in range(2))
    for moved in (model, trainer.model):  # away from the reference, so that the KL has a slope
        moved.model.norm.weight.data *= 1.3

    paths = torch.tensor([2, 153, 8 + 12 + 5])  # of the three correct texts
    rewards = torch.cat([1 - (paths / paths.float().mean() - 1).clamp(-0.9, 0.9), torch.zeros(1)])
    total = 0
    for tree, advantage in zip(trees, rewards - rewards.mean(), strict=True):
        ours, theirs = (plain_policy(m, WORDS.prompt("q"), tree, 0.7) for m in (model, reference))
        for (token, row), (_, old) in zip(ours, theirs, strict=True):
            kl = (row.exp() * (row - old.detach())).sum()
            total += -(cap or 1) * advantage * row[token] + 0.3 * kl
    expected = gradient_of(total / sum(map(total_tokens, trees)), model)
    assert torch.allclose(first_gradient(trainer), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "forked"),
    [
        ([], 8 + 12 + 5),
        (["latency.workers=1"], 8 + 7 + 12 + 5),
        (["latency.spawn_cost=5", "latency.prefill_cost=0.5"], 8 + 10 + 2 + 12 + 3 + 5),
    ],
)
def test_the_reward_prices_the_hardware(settings, forked):
    config = load_config("smoke", [*settings, "stages.grpo.rollouts=2"])
    worker = RolloutWorker(StageSpec.of(config, "grpo", None, None), Powers(), WORDS, World())
    traces = [Trace((0,), parse(text, WORDS)) for text in ("x" * 27 + " 3", FORKED)]
    expected = (30 - forked) / (30 + forked)
    own = [
        Rollout(None, build_response("q", trace, WORDS, config.latency), True) for trace in traces
    ]
    assert [rollout.advantage for rollout in worker.reward(own)] == pytest.approx(
        [-expected, expected]
    )


def test_a_gap_to_the_sampler_weighs_each_token_up_to_the_cap():
    logprobs = torch.tensor([0.4, 0.4, 0.4, 0.4]).log()
    batch = GrpoBatch(*[None] * 6, torch.tensor([0.4, 0.8, 0.01, torch.nan]).log(), None)
    assert importance_weights(batch, logprobs, 3.0).tolist() == pytest.approx([1, 0.5, 3, 1])
    assert importance_weights(batch, logprobs, None).tolist() == [1] * 4


def test_a_rollout_with_no_sampled_token_trains_nothing_and_ends_nothing(start):
    class FullForTheFirst(LocalDecoder):
        def advance(self):
            if any(state.request.episode == 0 for state in self._running.values()):
                raise CacheFull("no room", 0)
            return super().advance()

    rows = []
    work = job(start, "grpo", [Problem("q", "3")], steps=1, prompts=1, micro_tokens=1)
    train_stage(work, lambda _, row: rows.append(row), FullForTheFirst)
    assert rows[0]["status/context_full"] == 1 / work.stage.rollouts
    assert rows[0]["logprob_gap"] < 1e-4


def scripted_grpo(rank, work, rendezvous):
    """One step on TEXTS, shared out over the ranks. Rank 0 saves its metrics beside the model."""
    trees = [parse(text, WORDS) for text in TEXTS]
    if rendezvous:
        init_distributed(RankInfo(rank, 2, rank, 2), Rendezvous(str(rendezvous)).store(2))
        trees = trees[2 * rank : 2 * rank + 2]
    metrics = work.out.with_suffix(".json")
    train_stage(work, lambda _, row: metrics.write_text(json.dumps(row)), forcing(trees))


@pytest.mark.slow
def test_a_group_split_over_two_zero3_ranks_trains_as_on_one(start):
    """One rank decodes 153 steps in sequence while the other forks and is done after 25."""
    one = job(start, "grpo", [Problem("q", "3")], steps=1, prompts=1, learning_rate=1e-3)
    two = replace(
        one, world_size=2, sharding=Sharding(zero=3), uses_deepspeed=True, out=start.parent / "two"
    )
    scripted_grpo(0, one, None)
    torch.multiprocessing.spawn(scripted_grpo, (two, start.parent / "rendezvous"), nprocs=2)

    alone, together = (json.loads(w.out.with_suffix(".json").read_text()) for w in (one, two))
    assert alone["grad_norm"] > 0.1
    for key in ("loss", "grad_norm", "reward", "accuracy", "critical_path", "spawn_rate"):
        assert together[key] == pytest.approx(alone[key], abs=1e-5)
    before, *after = (
        torch.nn.utils.parameters_to_vector(AutoModelForCausalLM.from_pretrained(f).parameters())
        for f in (start, one.out, two.out)
    )
    assert (after[1] - after[0]).norm() < 0.01 * (after[0] - before).norm()


def test_the_sampler_follows_the_weights_as_they_change(start, monkeypatch):
    # A random model is never right, and with no reward its weights would stay as they are.
    monkeypatch.setattr(
        "forkwise.rl.rollouts.judge_all",
        lambda _, ps, rs, **__: [Rollout(p, r, True) for p, r in zip(ps, rs, strict=True)],
    )
    rows = []
    settings = {"steps": 3, "learning_rate": 1e-2, "temperature": 0.7}
    train_stage(
        job(start, "grpo", [Problem("q", "3")], **settings), lambda _, row: rows.append(row)
    )
    assert rows[0]["kl"] < 1e-6 < 1e-2 < rows[2]["kl"]
    assert max(row["logprob_gap"] for row in rows) < 1e-4


def test_a_model_that_overfits_one_trace_spawns_and_stops_after_a_reload(start):
    assert WORDS.tokenizer.pad_token == WORDS.tokenizer.eos_token
    settings = {"steps": 80, "batch_size": 1, "learning_rate": 1e-2}
    work = job(start, "sft", [Problem("q", "3", text=FORKED)], **settings)
    train_stage(work, lambda *_: None)
    response = Reasoner(work.out).generate("q")
    assert (response.text, response.status, response.widths) == (FORKED, "complete", [2])


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_one_process_keeps_its_batch_on_a_machine_of_several_gpus(start, stage, monkeypatch):
    set_up = TrainingArguments.__post_init__
    monkeypatch.setattr(
        TrainingArguments, "__post_init__", lambda self: (set_up(self), setattr(self, "_n_gpu", 8))
    )
    work = job(start, stage, [Problem("q", "3", text="3")])
    assert build_trainer(work).args.train_batch_size == work.stage.traces_per_step()


def test_a_reasoner_answers_as_before_after_other_calls_and_an_interruption(start):
    def interrupt(done, total):
        raise KeyboardInterrupt

    reasoner = Reasoner(start, "threads.max_tokens=30")
    first = reasoner.generate("q").text
    assert reasoner.generate("q", temperature=2).text != first
    with pytest.raises(KeyboardInterrupt):
        reasoner.generate_batch(list("abcdefgh"), temperature=2, progress=interrupt)
    assert reasoner.generate("q").text == first


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (SFTTrainer._init_training_state, ["max_steps"]),
        (SFTTrainer.get_decay_parameter_names, ["model"]),
        (SFTTrainer.compute_loss, ["model", "inputs", "return_outputs", "num_items_in_batch"]),
        (GRPOTrainer.compute_loss, ["model", "inputs", "return_outputs", "num_items_in_batch"]),
        (GRPOTrainer._prepare_inputs, ["generation_batch"]),
        (GRPOTrainer.training_step, ["model", "inputs", "num_items_in_batch"]),
        (GRPOTrainer._clip_grad_norm, ["model"]),
    ],
)
def test_the_methods_that_we_override_have_not_moved(method, parameters):
    assert list(inspect.signature(method).parameters)[1 : len(parameters) + 1] == parameters
