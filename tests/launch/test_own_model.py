"""A user's model, template and traces, through the commands."""

import json

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwise import Reasoner
from forkwise.data.markup import Branch, spawn
from forkwise.engine.scheduler import Scheduler
from tests.commands import read_rows, read_stages
from tests.templates import TEMPLATES, save_base_model

SYSTEM = "The code word is 5."
REPLY = "The answer is 5."


def imported(width=2, work="2"):
    """A response in Parallel-R1's format, whose threads mark no results."""
    return f"<Parallel>{f'<Path>{work}</Path>' * width}</Parallel>{REPLY}"


def own(width=2):
    return spawn([Branch("a", "2", "2")] * width) + REPLY


@pytest.fixture
def job(tmp_path, forkwise):
    """Runs a command on a recipe that trains a tiny model on one row for each response."""

    def job(command, responses, *settings, family="qwen3", **shape):
        rows = [
            {"system": SYSTEM, "question": f"Word {n}?", "response": response, "answer": "5"}
            for n, response in enumerate(responses)
        ]
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        test = {"system": SYSTEM, "question": "Word x?", "answer": "5"}
        (tmp_path / "test.jsonl").write_text(json.dumps(test))
        files = {part: str(tmp_path / f"{part}.jsonl") for part in ("train", "test")}
        recipe = {
            "run": {"dir": str(tmp_path / "run")},
            "model": {"name": str(save_base_model(tmp_path / "base", family, **shape))},
            "task": {"name": "math", **files},
            "stages": {"sft": {"kind": "sft", "steps": 1, "batch_size": 4, "learning_rate": 1e-2}},
            "wandb": {"mode": "disabled"},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return forkwise(command, tmp_path / "recipe.yaml", *settings)

    return job


def threads_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["threads"]


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("qwen3", [], f"<think>\nAdd them.\n</think>\n\n{REPLY}"),
        ("qwen3", ["template.enable_thinking=false"], REPLY),
        ("r1", [], f"Add them.\n</think>\n\n{REPLY}"),
        ("llama", ["template.today=2030-05-06"], f"<think>\nAdd them.\n</think>\n{REPLY}"),
        (
            "gpt-oss",
            ["template.reasoning_effort=low"],
            "<|channel|>analysis<|message|>Add them.<|end|>"
            f"<|start|>assistant<|channel|>final<|message|>{REPLY}",
        ),
    ],
)
def test_stock_generate_gives_the_trained_reply_and_stops(
    job, tmp_path, family, settings, expected
):
    response = REPLY if expected == REPLY else f"<think>\nAdd them.\n</think>\n{REPLY}"
    ran = job("run", [response] * 8, "stages.sft.steps=60", *settings, family=family)
    assert ran.code == 0, ran.err
    assert read_stages(tmp_path / "run")[-1]["eval"]["accuracy"] == 1

    folder = tmp_path / "run" / "model"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Word x?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([prompt]), max_new_tokens=100
    )
    assert tokenizer.decode(ids[0, len(prompt) :]) == expected + TEMPLATES[family][1]
    ours = Reasoner(folder).generate([("system", SYSTEM), ("user", "Word x?")])
    assert list(ours.trace.prompt) == prompt
    stored = json.loads((folder / "forkwise.json").read_text())["template"]
    assert [f"template.{key}={value}".lower() for key, value in stored.items()] == settings


def test_the_system_prompt_reaches_sft_grpo_and_evaluation(job, tmp_path, monkeypatch):
    from forkwise.launch.stages import train as stage_training

    prompts, prepare, train = [], Scheduler.prepare, stage_training.train_on_ranks

    def preparing(scheduler, prompt, sampling):
        prompts.append(prompt)
        return prepare(scheduler, prompt, sampling)

    def training(stage, *others):
        prompts.extend(trace.prompt for trace in stage.traces)
        return train(stage, *others)

    monkeypatch.setattr(Scheduler, "prepare", preparing)
    monkeypatch.setattr(stage_training, "train_on_ranks", training)
    grpo = "stages.rl={kind: grpo, steps: 1, prompts: 2, rollouts: 2}"
    # The default merge also samples plain text, which has no system prompt.
    assert job("run", [REPLY] * 4, grpo, "threads.max_tokens=16", "merge.method=sum").code == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert len(prompts) >= 4 + 4 + 2
    assert all(f"system\n{SYSTEM}<|im_end|>" in tokenizer.decode(list(ids)) for ids in prompts)


def test_a_trained_models_settings_hold_unless_the_recipe_sets_others(job, tmp_path):
    first = ["threads={join: full, context: isolated, max_width: 3, max_tokens: 40}"]
    first += ["latency.spawn_cost=2", "template.enable_thinking=false"]
    assert job("run", [own()] * 4, *first).code == 0
    again = [f"model.name={tmp_path / 'run' / 'model'}", f"run.dir={tmp_path / 'again'}"]
    assert job("run", [own()] * 4, *again, "threads.max_width=4").code == 0
    before, after = (Reasoner(tmp_path / name / "model") for name in ("run", "again"))
    assert after.inference == before.using("threads.max_width=4").inference
    assert after.inference.threads.join == "full"
    assert after.vocabulary.decode(after.vocabulary.prompt("?")).endswith("</think>\n\n")


@pytest.mark.slow
def test_imported_traces_get_their_join_and_limits_and_the_run_resumes(job, tmp_path):
    responses = [imported(width=10, work="z" * 600)] * 2 + [imported()] * 2
    ran = job("run", responses, max_position_embeddings=16384)
    assert ran.code == 0, ran.err
    fitted = threads_of(tmp_path / "run")
    assert (fitted["join"], fitted["max_width"]) == ("full", 10)
    assert 600 < fitted["max_tokens"] < 900
    assert read_stages(tmp_path / "run")[0]["traces"] == {"kept": 4, "forked": 4, "dropped": {}}
    assert vars(Reasoner(tmp_path / "run" / "model").inference.threads) == fitted
    assert job("run", responses, max_position_embeddings=16384).code == 0


def test_traces_that_fit_change_no_setting(job, tmp_path):
    assert job("synth", [own()] * 4).code == 0
    fitted = threads_of(tmp_path / "run")
    assert (fitted["join"], fitted["max_width"], fitted["max_tokens"]) == ("results", 8, 512)


@pytest.mark.parametrize(
    ("response", "setting", "message"),
    [
        (imported(), "threads.join=results", "Set threads.join=full"),
        (own(width=5), "threads.max_width=4", "Set it to 5"),
        ("z" * 200 + REPLY, "threads.max_tokens=100", "most answers would be cut short"),
        ("z" * 600 + REPLY, "seed=0", "overflow the model's context of 512 tokens"),
        (f"<think>Hm.</think>{REPLY}", "template.enable_thinking=false", "switches that off"),
        (REPLY, "template.enable_thinkin=false", "Did you mean 'enable_thinking'"),
    ],
    ids=["join", "width", "tokens", "context", "thinking", "argument"],
)
def test_settings_that_cannot_fit_the_traces_are_refused(job, tmp_path, response, setting, message):
    ran = job("run", [response] * 4, setting)
    assert (ran.code, message in ran.err) == (2, True), ran.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (own(width=9), "past threads.max_width=8"),
        (imported(), "whose threads return nothing to threads.join=results"),
        ("z" * 600 + REPLY, "that overflow the model's context of 512 tokens"),
    ],
    ids=["width", "join", "context"],
)
def test_one_odd_row_is_named_counted_and_left_out(job, tmp_path, odd, reason):
    ran = job("run", [own()] * 24 + [odd], "threads.max_tokens=40")
    assert ran.code == 0, ran.err
    assert f"train.jsonl, line 25: dropped 1 {reason}" in ran.err
    traces = read_stages(tmp_path / "run")[0]["traces"]
    assert (traces["kept"], traces["dropped"]) == (24, {reason: 1})


def test_grpo_leaves_out_rows_that_it_cannot_ask_or_judge(job, tmp_path, forkwise):
    job("synth", [REPLY] * 4)
    long = {"question": "z" * 600, "answer": "5"}
    chat = [{"role": "user", "content": "A poem?"}, {"role": "assistant", "content": "Roses, no."}]
    rows = [*read_rows(tmp_path / "train.jsonl"), long, {"messages": chat}]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ran = forkwise(
        *("run", tmp_path / "recipe.yaml", f"task.train={tmp_path / 'more.jsonl'}"),
        *("stages.rl={kind: grpo, steps: 3, prompts: 2, rollouts: 2}", "threads.max_tokens=16"),
    )
    assert ran.code == 0, ran.err
    assert "line 5: dropped 1 that overflow" in ran.err
    assert "line 6: dropped 1 with no gold answer" in ran.err
    assert read_stages(tmp_path / "run")[0]["traces"]["kept"] == 5


def test_inspect_shows_what_a_run_would_train_on(job, tmp_path, forkwise):
    job("synth", [imported(width=9)] * 2 + ["<think>Cut short"])
    first, _, cut = forkwise(
        "inspect", tmp_path / "train.jsonl", "--model", tmp_path / "base", "--json"
    ).rows()
    join = next(span for span in first["spans"] if span["tokens"][0] == "<join>")
    assert join["tokens"].count("</thread>") == 9
    assert "never closed" in cut["dropped"]


def test_a_stage_that_does_not_fit_a_begun_run_is_given_a_way_out(job, tmp_path):
    assert job("run", [REPLY] * 4, "threads.max_tokens=16").code == 0
    row = {"question": "q", "response": imported(), "answer": "5"}
    (tmp_path / "more.jsonl").write_text(json.dumps(row))
    more = f"name: math, train: {tmp_path / 'more.jsonl'}, test: {tmp_path / 'test.jsonl'}"
    stage = "stages.more={kind: sft, tasks: [more]}"
    assert "do so in a new run.dir" in job("run", [REPLY] * 4, f"tasks.more={{{more}}}", stage).err
