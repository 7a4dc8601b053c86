"""SFT and then GRPO from Python, on a dataset and with a reward of your own."""

from datasets import Dataset
from trl import GRPOConfig, SFTConfig

from forkwise import Branch, GRPOTrainer, Reasoner, SFTTrainer, spawn


def row(a, b):
    squares = spawn([Branch(f" Square {n}.", f"{n} * {n}", f"{n * n}") for n in (a, b)])
    question, answer = f"What is {a}^2 + {b}^2?", a * a + b * b
    return {"prompt": question, "answer": answer, "text": f"{squares}The answer is {answer}."}


def quick_and_right(completions, answer, responses, **kwargs):
    rows = zip(completions, answer, responses, strict=True)
    return [f"is {gold}." in text and 1 - r.critical_path / 100 for text, gold, r in rows]


data = Dataset.from_list([row(a, b) for a in range(2, 10) for b in range(2, 10)])
shared = {"bf16": False, "per_device_train_batch_size": 4, "save_strategy": "no"}
args = SFTConfig("runs/squares", max_steps=30, learning_rate=3e-4, **shared)
sft = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", args, train_dataset=data)
sft.train()
args = GRPOConfig(
    "runs/squares", max_steps=2, num_generations=4, max_completion_length=60, **shared
)
grpo = GRPOTrainer(sft.model, quick_and_right, args, train_dataset=data)
grpo.train()
grpo.save_model()
print(Reasoner("runs/squares").generate("What is 3^2 + 7^2?").text)
