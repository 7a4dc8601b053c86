"""The alternative to merging, for smollm2.py: replaying self-sampled text during SFT."""

from pathlib import Path
from random import Random

from experiment import use_one_thread

from forkwise import Problem, Reasoner
from forkwise.evals.likelihood import tokenized
from forkwise.launch.merging.sampling import general_traces
from forkwise.launch.run_folder.folder import RunFolder, read_rows
from forkwise.rl.spec import StageSpec
from forkwise.rl.train import train_stage
from forkwise.storage.files import atomic_dir

_SAMPLE_TOKENS = 130  # somewhat above the mean of what a model writes from nothing


def train_with_replay(unmerged: Path) -> Path:
    """Repeat a run's SFT with one more example for each step, and return the model's folder.

    Those are the samples of a merge: plain text and conversations that the base model writes.
    """
    folder, out = RunFolder(unmerged), unmerged.with_name("replay") / "model"
    if out.exists():
        return out
    use_one_thread()
    config = folder.stored_config()
    base, sft = Reasoner(folder.initial_model, seed=config.seed), config.stages["sft"]
    rows, rng = read_rows(folder.trace_file("sft"), ""), Random(config.seed)
    traces = tokenized(base, [Problem(row["question"], "", text=row["text"]) for row in rows])
    samples = general_traces(base, _SAMPLE_TOKENS * sft.steps, config.eval.batch_size, rng)
    traces += rng.sample(samples, sft.steps)
    vars(sft)["batch_size"] += 1
    with atomic_dir(out) as draft:
        spec = StageSpec.of(config, "sft", folder.initial_model, draft, traces=traces)
        train_stage(spec, lambda step, metrics: print(f"replay {step}: {metrics['loss']:.3f}"))
    return out
