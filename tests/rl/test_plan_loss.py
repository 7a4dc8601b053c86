"""The loss on the plan, against a plain forward pass with every logit."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.trace import Tag, total_tokens
from forkwise.rl.train import build_trainer
from tests.rl.test_trainers import TEXTS, WORDS, first_gradient, forcing, gradient_of, job
from tests.support import plain_policy

# The reference's rows leave out the tokens that are never sampled.
SAMPLED = [token for token in range(len(WORDS.tokenizer)) if token not in WORDS.never_sampled(0)]
PLAN = Tag.SPAWN, Tag.RACE, Tag.TASK, Tag.END_SPAWN, Tag.END_RACE
TAGS = [SAMPLED.index(WORDS.ids[tag]) for tag in PLAN]


def choices(row):
    others = [token for token in range(len(row)) if token not in TAGS]
    return torch.cat([row[TAGS], row[others].logsumexp(0, keepdim=True)])


@pytest.mark.parametrize("micro_tokens", [4096, 1])
def test_the_plans_gradient_is_that_of_its_choices_and_their_kl(start, micro_tokens):
    trees = [parse(text, WORDS) for text in TEXTS]
    settings = {"steps": 1, "prompts": 1, "temperature": 0.7, "kl": 0.3}

    def gradient(weight):
        own = settings | {"plan_weight": weight, "micro_tokens": micro_tokens}
        trainer = build_trainer(job(start, "grpo", [Problem("q", "3")], **own), forcing(trees))
        trainer.model.model.norm.weight.data *= 1.3  # so that the KL has a slope
        return first_gradient(trainer)

    model, reference = (AutoModelForCausalLM.from_pretrained(start) for _ in range(2))
    model.model.norm.weight.data *= 1.3
    paths = torch.tensor([2.0, 153, 8 + 12 + 5, 5])  # the last is wrong, and is priced too
    rewards = torch.tensor([1, 1, 1, 0]) - 0.75 * (paths / paths.mean() - 1).clamp(-0.9, 0.9)
    rewards[3] = rewards.min()  # that of the slow correct one, which it may not pass
    total = 0
    for tree, advantage in zip(trees, rewards - rewards.mean(), strict=True):
        ours, theirs = (plain_policy(m, WORDS.prompt("q"), tree, 0.7) for m in (model, reference))
        for (token, row), (_, old) in zip(ours, theirs, strict=True):
            now, before = choices(row), choices(old.detach())
            made = now[TAGS.index(token) if token in TAGS else -1]
            total += -advantage * made + 0.3 * (before.exp() * (before - now)).sum()
    tokens = sum(map(total_tokens, trees))
    expected = gradient_of(2 * (tokens / 4) ** 0.5 * total / tokens, model)
    assert expected.norm() > 0.01
    assert torch.allclose(gradient(2) - gradient(0), expected, atol=1e-5)
