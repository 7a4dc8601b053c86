"""What `forkwise bench` can time. Reading this needs no torch."""

# Each is the module of this package that holds `measure(subject)`.
ENTRIES = ("threads", "answer", "rollout", "train", "prefix", "step", "merge", "memory", "peer")

PROMPT_TOKENS = 200
INSTALL_PEER = (
    "In a checkout, `make peer` builds it. Elsewhere, run `CMAKE_ARGS=-DGGML_NATIVE=ON pip install "
    "--no-cache-dir --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf`, "
    "after uninstalling any other build."
)

# The least ratios that are aimed at, for one subject: this shape, in float32 on a CPU.
GOAL_SHAPE = "smollm2-135m"
GOALS = {
    "threads": 3.3,
    "answer": 0.85,
    "rollout": 3,
    "train": 3,
    "prefix": 3,
    "step": 2,
    "merge": 4,
    "peer": 2,
}
