"""SFT and then GRPO from Python, on a dataset and with a reward of your own."""

from datasets import Dataset
from trl import GRPOConfig, SFTConfig

from forkwise import Branch, GRPOTrainer, Reasoner, SFTTrainer, spawn


def row(a, b):
    threads = spawn([Branch(f" Square {n}.", f"{n} * {n}", f"{n * n}") for n in (a, b)])
    prompt, top = f"What is the larger of {a}^2 and {b}^2?", max(a, b) ** 2
    return {"prompt": prompt, "answer": top, "text": f"{threads}The answer is {top}."}


def used_threads(responses, defaults, **kwargs):  # `defaults` is correctness less latency
    return [x + 0.1 * bool(r.widths) for r, x in zip(responses, defaults, strict=True)]


data = Dataset.from_list([row(a, b) for a in range(2, 10) for b in range(2, 10)])
both = {"output_dir": "squares", "per_device_train_batch_size": 4, "bf16": False}
args = SFTConfig(max_steps=30, learning_rate=3e-4, save_strategy="no", **both)
sft = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", args, train_dataset=data)
sft.train()
args = GRPOConfig(max_steps=2, num_generations=4, max_completion_length=60, **both)
grpo = GRPOTrainer(sft.model, used_threads, args, train_dataset=data)
grpo.train()
grpo.save_model()
print(Reasoner("squares").generate("What is the larger of 3^2 and 7^2?").text)
