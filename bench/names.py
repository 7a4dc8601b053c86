"""What `forkwise bench` can time. Reading this needs no torch."""

# Each is the module of this package that holds `measure(subject)`.
ENTRIES = ("threads", "answer", "rollout", "train", "step", "merge", "memory", "llama")

# The least ratios that are aimed at, for one subject: this shape, in float32 on a CPU.
GOAL_SHAPE = "smollm2-135m"
GOALS = {"threads": 3.3, "answer": 0.85, "rollout": 3, "train": 3, "step": 2, "merge": 4}
