import pytest
import torch

from forkwise.bench.replay import ForcedDecoder, Script
from forkwise.configs.schema import Engine, Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.text import parse
from forkwise.data.trace import Span, critical_path, sampled_spans, walk
from forkwise.engine.decoder import Request
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.scheduler import Scheduler
from tests.plans import Plan
from tests.support import (
    ScriptedDecoder,
    as_tree_model,
    model_pair,
    plain_model,
    script_of,
    vocabulary,
)

WORDS = vocabulary()


def sample(model, prompt, count, temperature=0.0, banned=()):
    decoder = LocalDecoder(model, WORDS, temperature)
    decoder.submit(decoder.open(()), Request(prompt, count, stops=(), banned=banned))
    while not (ended := decoder.advance()):
        pass
    return ended[0][1].ids


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_greedy_tokens_equal_transformers_generate(family):
    plain, model = model_pair(family)
    prompt = WORDS.prompt("add 12")
    expected = plain.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=30,
        do_sample=False,
        suppress_tokens=WORDS.never_sampled(plain.config.vocab_size),
    )[0, len(prompt) :].tolist()
    assert list(sample(model, prompt, len(expected))) == expected


def test_each_token_is_computed_once_and_all_live_threads_share_a_pass():
    model = as_tree_model(plain_model("llama"))
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda _, i, o: passes.append(i[0].numel()))
    forked = parse(spawn([Branch("a", "b" * 3, "1"), Branch("c", "d" * 9, "2")]) + "e", WORDS)
    trees = [forked, forked, parse("f", WORDS)]
    prompt = WORDS.prompt("a long shared question")
    decoder = ForcedDecoder(model, WORDS).follow(map(Script.of, trees))
    Scheduler(decoder, WORDS, Threads(), mask_limits=False).run([prompt] * 3)

    assert len(passes) == critical_path(forked)
    written = sum(len(p.ids) for tree in trees for p in walk(tree) if isinstance(p, Span))
    assert sum(passes) == len(prompt) + written - 7  # no thread reads its own last token
    assert passes[8] == 4  # two episodes of two children; the third has left
    assert passes[14] == 2  # the short children have left too


def test_a_row_beyond_the_tokenizer_is_never_sampled_even_with_the_top_logit():
    model = as_tree_model(plain_model("llama"))
    never = WORDS.never_sampled(model.config.vocab_size)
    boost = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(never), 100.0)
    model.lm_head.register_forward_hook(lambda _, i, logits: logits + boost)
    for temperature in (0.0, 1.0):
        assert not set(sample(model, WORDS.prompt("q"), 40, temperature)) & set(never)


def test_a_banned_token_gives_way_to_the_next_best():
    model, prompt = model_pair("llama")[1], WORDS.prompt("q")
    best = sample(model, prompt, 1)
    assert sample(model, prompt, 1, banned=best) != best


def test_samples_follow_the_plain_models_distribution():
    (plain, model), prompt, draws = model_pair("llama"), WORDS.prompt("q"), 4000
    decoder = LocalDecoder(model, WORDS, 0.7)
    question = decoder.open(prompt)
    for seed in range(draws):
        decoder.submit(decoder.fork(question), Request((), 1, stops=(), seed=seed))
    tokens = torch.tensor([span.ids[0] for _, span in decoder.advance()])

    logits = plain(torch.tensor([prompt])).logits[0, -1] / 0.7
    logits[WORDS.never_sampled(len(logits))] = -torch.inf
    expected, counts = logits.softmax(0) * draws, tokens.bincount(minlength=len(logits))
    assert counts.sum() == draws
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + (expected > 0)).all()


def test_rollouts_of_one_prompt_vary_whatever_the_checkpoints_defaults():
    model = as_tree_model(plain_model("llama"))
    model.generation_config.update(do_sample=False)
    decoder = LocalDecoder(model, WORDS, 1.0)
    prompts = [WORDS.prompt("q")] * 8
    done = Scheduler(decoder, WORDS, Threads(max_tokens=6), mask_limits=False).run(prompts)
    assert len({sampled_spans(trace.root)[0].ids for trace in done}) == 8


def test_an_episodes_samples_depend_on_its_seed_and_not_on_what_runs_beside_it():
    def sampled(seeds, at_once=None, cache_tokens=4096):
        decoder = LocalDecoder(
            model_pair("llama")[1], WORDS, 1.0, Engine(cache_tokens=cache_tokens)
        )
        scheduler = Scheduler(decoder, WORDS, Threads(max_tokens=12), mask_limits=False)
        done = scheduler.run([WORDS.prompt("q")] * len(seeds), at_once, seeds=seeds)
        return [[span.ids for span in sampled_spans(trace.root)] for trace in done]

    together = sampled(range(6))
    assert sampled(range(6), at_once=2) == sampled(range(6), cache_tokens=20) == together
    assert sampled([4, 1]) == [together[4], together[1]]


def test_no_two_requests_of_a_group_share_a_seed():
    twins = [Plan("a", [("", "spawn", [Plan("b", [], "c", "1")] * 2)], "", "2")] * 2
    plan = Plan("", [("", "spawn", twins)] * 2, "", None)
    decoder = ScriptedDecoder().follow(script_of(plan, WORDS) for _ in range(4))
    Scheduler(decoder, WORDS, Threads(), mask_limits=False).run([WORDS.prompt("q")] * 4)
    assert len({request.seed for request in decoder.submitted}) == len(decoder.submitted) > 100


@pytest.mark.parametrize("join", ["results", "cache"])
def test_the_cache_of_cancelled_threads_and_their_descendants_is_used_again(join):
    def slots(races):
        loser = Plan("a", [("", "spawn", [Plan("b", [], "c" * 99, None)] * 4)], "", None)
        fork = ("", "race", [loser, loser, Plan("e", [], "f" * 30, "1")])
        decoder = ForcedDecoder(model_pair("llama")[1], WORDS)
        decoder.follow([script_of(Plan("", [fork] * races, "", None), WORDS)])
        Scheduler(decoder, WORDS, Threads(join=join), mask_limits=False).run([WORDS.prompt("q")])
        return decoder.cache.peak

    # A race adds its block and its join, and with `cache` the winner's 36 tokens, but no loser's.
    assert slots(1) > 200
    assert slots(3) - slots(1) == 2 * (8 + (4 if join == "results" else 2 + 36))
