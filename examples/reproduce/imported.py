"""Train SmolLM2 on imported parallel traces and then on DAPO-Math, and test it on MATH-500.

DATA is a folder with verl_parallel_sft_first100.parquet, verl_dapo_first200.parquet and
math500_test.jsonl; docs/results.md says where they come from. The run is runs/imported, and the
figures go to results/imported.json.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from experiment import (
    PLAIN_GRPO,
    Figures,
    Tables,
    argument_parser,
    forkwise,
    outcomes,
    read_stages,
    train,
    training_figures,
    write_results,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from forkwise import Reasoner
from forkwise.configs.schema import Threads
from forkwise.evals.evaluate import evaluate
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.tasks.registry import load_task

SEED = 0
FILES = {
    "tasks.traces.train": "verl_parallel_sft_first100.parquet",
    "tasks.problems.train": "verl_dapo_first200.parquet",
    "tasks.problems.test": "math500_test.jsonl",
}
PROMPTS = (
    "What is the capital of France?",
    "What is 17 + 25?",
    "A box holds 12 pencils. How many pencils are in 4 boxes?",
    "Mia buys 3 bags of 6 apples and 2 bags of 5 pears. How many fruits does she have?",
)
_STAGES = {"sft-merged": "After SFT", "grpo-merged": "After GRPO"}


def scores_on_problems_of(tested: str, run: Path) -> dict[str, Figures]:
    """Score the model of each stage on the test problems of the stage named `tested`.

    A run stores each stage's answers to its own problems only, so the other model answers here.
    """
    folder, stored = RunFolder(run), read_stages(run)[tested].rollouts
    task, problems = load_task("math", {}), [rollout.problem for rollout in stored]
    batch_size = folder.stored_config().eval.batch_size

    def scores(stage: str) -> Figures:
        if stage == tested:
            return outcomes(stored)
        reasoner = Reasoner(folder.stage_model(stage))
        return outcomes(evaluate(reasoner, task, problems, batch_size=batch_size))

    return {title: scores(stage) for stage, title in _STAGES.items()}


def stock_generation(export: Path, limit: int, held_out: list[str]) -> dict[str, Figures]:
    """Give each prompt to transformers' own `generate`, and count the replies that end."""
    tokenizer = AutoTokenizer.from_pretrained(export, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(export, dtype="float32")
    stops = model.generation_config.eos_token_id
    stops = set(stops if isinstance(stops, list) else [stops])

    def stopping(prompts: Sequence[str]) -> Figures:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        replies = output[:, inputs["input_ids"].shape[1] :].tolist()
        return {"prompts": len(prompts), "stopped": sum(bool(stops & set(r)) for r in replies)}

    return {"Held-out SFT rows": stopping(held_out), "Short general questions": stopping(PROMPTS)}


def measure(run: Path) -> Tables:
    """Measure a run that has been exported."""
    threads, defaults = RunFolder(run).stored_config().threads, asdict(Threads())
    fitted = [f"threads.{k}={v}" for k, v in asdict(threads).items() if v != defaults[k]]
    training = training_figures(read_stages(run)) | {"fitted": " ".join(fitted) or None}
    held_out = [rollout.problem.question for rollout in read_stages(run)["sft"].rollouts]
    return {
        "math500": scores_on_problems_of("grpo-merged", run),
        "held_out": scores_on_problems_of("sft-merged", run),
        "training": {"This run": training},
        "stock_generation": stock_generation(run / "export", threads.max_tokens, held_out),
    }


def main(data: Path) -> int:
    run = train(
        "imported",
        "imported",
        "merge.method=sum",
        PLAIN_GRPO,
        *(f"{key}={data / name}" for key, name in FILES.items()),
    )
    forkwise("export", run)
    return write_results("imported", [SEED], measure(run), {}, ["DATA"])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    sys.exit(main(parser.parse_args().data.absolute()))
