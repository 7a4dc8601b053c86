import subprocess
import sys

PROGRAM = """
import sys
for name in ("trl", "deepspeed", "datasets", "wandb", "omegaconf", "math_verify"):
    sys.modules[name] = None
import forkwise.data.packing, forkwise.engine.reasoner, forkwise.merge.merge
"""


def test_traces_the_engine_and_merging_load_without_the_training_stack():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_training_and_the_pipeline_load_without_the_clients_of_services():
    """`make gpu-check` runs on machines that lack them."""
    program = (
        "import sys; sys.modules.update(openai=None, fastapi=None, wandb=None, deepspeed=None); "
        "import forkwise.rl.train, forkwise.launch.pipeline"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
