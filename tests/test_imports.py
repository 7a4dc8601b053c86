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
