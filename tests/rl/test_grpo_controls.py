"""Several updates on a batch, clipping, and leaving rollouts out."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from forkwise.configs.load import load_config
from forkwise.configs.schema import GrpoStage
from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.errors import UserError
from forkwise.rl.grpo import grpo_config
from forkwise.rl.grpo_loss import policy_losses
from forkwise.rl.train import build_trainer, train_stage
from tests.rl.conftest import job_in, rows_of
from tests.rl.ranks import on_ranks
from tests.rl.test_trainers import TEXTS, WORDS, first_gradient, forcing, job
from tests.support import plain_policy


def weights_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("clips", [(0.2, None), (0.2, 0.28), (0, 0)])
def test_one_update_gives_the_unclipped_loss_and_gradient_exactly(clips):
    generator = torch.Generator().manual_seed(0)
    logprobs, advantages = torch.randn(2, 200, generator=generator)
    logprobs.requires_grad_()
    stage = GrpoStage(clip_low=clips[0], clip_high=clips[1])
    ours, clipped = policy_losses(logprobs, logprobs.detach(), advantages, stage)
    plain = -torch.exp(logprobs - logprobs.detach()) * advantages
    assert not clipped.any()
    assert torch.equal(ours, plain)
    assert torch.equal(*(torch.autograd.grad(each.sum(), logprobs)[0] for each in (ours, plain)))


def test_the_clipped_loss_is_trls(start):
    spec = job(start, "grpo", [], updates=2, clip_low=0.1, clip_high=0.3, kl=0)
    model = AutoModelForCausalLM.from_pretrained(start)
    data = Dataset.from_dict({"prompt": ["q"]})
    trl = GRPOTrainer(
        model, lambda **_: [], grpo_config(spec), data, processing_class=WORDS.tokenizer
    )
    trl.current_gradient_accumulation_steps = 1
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 40, (4, 12), generator=generator)
    logprobs = model(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None])[..., 0]
    old = logprobs.detach() + 0.3 * torch.randn(4, 10, generator=generator)
    advantages = torch.tensor([1.0, -1.0, 0.5, -0.5])
    inputs = {
        "prompt_ids": ids[:, :2],
        "prompt_mask": torch.ones(4, 2),
        "completion_ids": ids[:, 2:],
        "completion_mask": torch.ones(4, 10),
        "advantages": advantages,
        "old_per_token_logps": old,
        "num_items_in_batch": torch.tensor(40.0),
    }
    theirs = trl.compute_loss(model, inputs)

    ours, clipped = policy_losses(logprobs, old, advantages[:, None], spec.stage)
    assert 0.1 < clipped.float().mean() < 0.9
    assert ours.mean().item() == pytest.approx(theirs.item(), abs=1e-5)


@pytest.mark.parametrize(("updates", "minibatches"), [(3, 1), (4, 2)])
def test_several_updates_equal_a_plain_ppo_loop(start, updates, minibatches):
    trees = [parse(text, WORDS) for text in TEXTS]
    settings = {"steps": 1, "prompts": 1, "kl": 0, "learning_rate": 3e-3, "micro_tokens": 60}
    settings |= {"plan_weight": 0}
    clips = {"clip_low": 0.05, "clip_high": 0.1, "updates": updates, "minibatches": minibatches}
    spec, rows = job(start, "grpo", [Problem("q", "3")], **settings, **clips), []
    train_stage(spec, lambda _, row: rows.append(row), forcing(trees))

    model = AutoModelForCausalLM.from_pretrained(start)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)

    def logprobs(tree):
        return torch.stack([row[t] for t, row in plain_policy(model, WORDS.prompt("q"), tree)])

    paths = torch.tensor([2, 153, 8 + 12 + 5])  # of the three correct texts
    rewards = torch.cat([1 - (paths / paths.float().mean() - 1).clamp(-0.9, 0.9), torch.zeros(1)])
    old, size = [logprobs(tree).detach() for tree in trees], 4 // minibatches
    for update in range(updates):
        losses = []
        for index in range(update % minibatches * size, (update % minibatches + 1) * size):
            ratio, gain = (
                (logprobs(trees[index]) - old[index]).exp(),
                (rewards - rewards.mean())[index],
            )
            losses.append(-torch.minimum(ratio * gain, ratio.clamp(0.95, 1.1) * gain))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert 0 < rows[0]["clip_ratio"] < 1
    assert rows[0]["logprob_gap"] < 1e-4
    assert (weights_of(spec.out) - expected).norm() < 0.01 * (expected - weights_of(start)).norm()


def test_a_group_with_equal_rewards_is_dropped_from_the_loss_and_its_mean(start):
    def gradient(texts, **settings):
        problems = [Problem("q", "3")] * (len(texts) // 4)
        spec = job(start, "grpo", problems, steps=1, prompts=len(problems), kl=0, **settings)
        spec.stage.plan_weight = 0  # its advantages follow the accuracy of the whole batch
        trainer = build_trainer(spec, forcing([parse(text, WORDS) for text in texts]))
        return first_gradient(trainer), trainer.state.log_history[0]

    both = [*TEXTS, *["a long and wrong answer, 4"] * 4]
    dropped, metrics = gradient(both, drop_uniform_groups=True)
    assert torch.allclose(dropped, gradient(TEXTS)[0], atol=1e-6)
    assert gradient(both)[0].norm() < 0.8 * dropped.norm()
    assert (metrics["trained_share"], metrics["frac_reward_zero_std"]) == (0.5, 0.5)


def test_a_truncated_rollout_is_masked_and_still_counts_in_the_mean_reward(start):
    texts = ["3", "x" * 300, "no 4", "no 5"]
    trees = [parse(text, WORDS) for text in texts]
    settings = {"steps": 1, "prompts": 1, "kl": 0, "plan_weight": 0, "mask_truncated": True}
    spec = job(start, "grpo", [Problem("q", "3")], **settings)
    trainer = build_trainer(spec, forcing(trees))
    model = AutoModelForCausalLM.from_pretrained(start)
    terms = [
        -advantage * row[token]
        for index, advantage in [(0, 0.75), (2, -0.25), (3, -0.25)]
        for token, row in plain_policy(model, WORDS.prompt("q"), trees[index])
    ]
    expected = torch.autograd.grad(torch.stack(terms).mean(), [*model.parameters()])
    expected = torch.cat([each.flatten() for each in expected])
    assert torch.allclose(first_gradient(trainer), expected, atol=1e-5)
    assert trainer.state.log_history[0]["trained_share"] == 0.75


def test_a_step_with_nothing_left_to_train_on_changes_no_weight(start):
    settings = {"steps": 2, "prompts": 1, "drop_uniform_groups": True, "updates": 2}
    spec = job(start, "grpo", [Problem("q", "unreachable")], learning_rate=0.1, **settings)
    rows = rows_of(spec)
    assert [(row["trained_share"], row["loss"]) for row in rows] == [(0, 0)] * 2
    assert torch.equal(weights_of(spec.out), weights_of(start))


@pytest.mark.slow
def test_two_zero3_ranks_update_validate_and_keep_the_best_as_one_process_does(taught, tmp_path):
    settings = [
        *("task.name=math", "task.options={}"),
        # A minibatch has one trace at most, so one rank or both have none.
        "stages.grpo={steps: 2, updates: 12, minibatches: 12, learning_rate: 1e-4}",
        "stages.grpo={drop_uniform_groups: true, mask_truncated: true}",
        "stages.grpo={eval_every: 1, keep_best: true}",
    ]
    one = job_in(tmp_path / "one", taught, "grpo", *settings)
    two = job_in(tmp_path / "two", taught, "grpo", *settings, "launch.ranks=2", "sharding.zero=3")
    alone, (together, _) = rows_of(one), on_ranks(two)
    assert alone[1]["trained_share"] > 0
    for ours, theirs in zip(alone, together, strict=True):
        for key in ours.keys() - {"step_time", "logprob_gap", "clip_ratio"}:
            assert theirs[key] == pytest.approx(ours[key], abs=2e-3), key
    update = weights_of(one.out) - weights_of(taught)
    assert (weights_of(two.out) - weights_of(one.out)).norm() < 0.02 * update.norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{updates: 3, minibatches: 2}", "updates=3 must be a multiple of stages.grpo.minibatches"),
        ("{updates: 32, minibatches: 32}", "minibatches is more than the 16 rollouts"),
        ("{clip_low: 1.5}", "clip_low must be from 0 to 1"),
        ("{keep_best: true}", "keep_best chooses by validation scores"),
    ],
)
def test_bad_controls_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("smoke", [f"stages.grpo={settings}"])
