import pytest

from forkwise.configs.load import load_config
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.data.tokenization import training_trace
from forkwise.models.metadata import ModelMetadata, write_metadata
from forkwise.rl.spec import Checkpointing, StageSpec
from forkwise.rl.train import train_stage
from tests.support import plain_model, vocabulary

FORKED = spawn([Branch(" a", "work", "1"), Branch(" b", "more work", "2")]) + "so 3"
PROBLEMS = [
    Problem(question, "3", text=text)
    for question in ("q", "a longer one")
    for text in ("3", "x" * 40 + " 3", "no 4", *[FORKED] * 4)
]
SMALL = [
    "stages.sft={steps: 4, batch_size: 5, learning_rate: 1e-3, micro_tokens: 60, warmup_steps: 1}",
    "stages.grpo={steps: 3, prompts: 3, rollouts: 4, learning_rate: 1e-3, micro_tokens: 90}",
    "stages.sft.decay_share=0.5",
    "run.checkpoint_minutes=0",
]


def config_of(start, *settings):
    return load_config("smoke", [f"model.name={start}", *SMALL, *settings])


def tokenized(problems, config):
    return [training_trace(problem, vocabulary(), config.threads) for problem in problems]


def job_in(folder, start, name, *settings):
    """It saves a checkpoint after each step but the last."""
    config = config_of(start, *settings)
    traces = tokenized(PROBLEMS, config)
    folder.mkdir(parents=True, exist_ok=True)
    saving = Checkpointing(
        folder / "checkpoints", config.run.checkpoint_minutes, folder / "stop", ""
    )
    return StageSpec.of(
        config,
        name,
        start,
        folder / "model",
        traces=traces,
        problems=PROBLEMS,
        validation=[[PROBLEMS[0], PROBLEMS[-1], Problem("another", "3")]],
        checkpointing=saving,
    )


def rows_of(job):
    rows = []
    train_stage(job, lambda _, row: rows.append(row))
    return rows


@pytest.fixture
def start(tmp_path):
    folder = tmp_path / "start"
    plain_model("llama", tie_word_embeddings=True).save_pretrained(folder)
    vocabulary().tokenizer.save_pretrained(folder)
    write_metadata(folder, ModelMetadata())
    return folder


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A Qwen3, which has norms inside its heads. Its samples vary, and some fork."""
    start = tmp_path_factory.mktemp("start")
    plain_model("qwen3").save_pretrained(start)
    vocabulary().tokenizer.save_pretrained(start)
    write_metadata(start, ModelMetadata())
    settings = ["stages.sft={steps: 120, learning_rate: 1e-2, micro_tokens: 999}"]
    job = job_in(
        tmp_path_factory.mktemp("taught"), start, "sft", *settings, "run.checkpoint_minutes=9"
    )
    rows_of(job)
    return job.out
