"""Training a recipe once for each way of merging, for smollm2.py and continual.py.

A way is a merge method, `sum-STEP` for a scaled sum, `none` for no merge, or `joint` for training
on all tasks at once. Each takes the stages that it has in common with the run that has no merge.
"""

from collections.abc import Sequence
from pathlib import Path

from experiment import RUNS, train

from forkwise.configs.load import load_config, to_yaml
from forkwise.configs.schema import Config, Merge

OURS = Merge.method


def title(way: str) -> str:
    if way.startswith("sum-"):
        return f"`sum` at {way.removeprefix('sum-')}"
    others = {"none": "No merge", "joint": "Joint training", "replay": "SFT with replay"}
    return others.get(way, f"`{way}`")


def configure(recipe: str, folder: Path, way: str, settings: Sequence[str]) -> Config:
    """Return the recipe's settings for one way of merging."""
    method = way if way in (OURS, "gcwm") else "sum"
    config = load_config(recipe, [*settings, f"merge.method={method}", f"run.dir={folder / way}"])
    (name, first), *later = config.stages.items()
    if way.startswith("sum-"):  # the first stage stands for pretraining, and is kept whole
        config.merge.step, first.merge_step = float(way.removeprefix("sum-")), 1.0
    if way == "joint":  # one stage takes the steps and the tasks of all the later stages
        joint = later[0][1]
        joint.tasks, joint.steps = first.tasks, sum(stage.steps for _, stage in later)
        config.stages = {name: first, "joint": joint}
    return config


def train_config(config: Config, name: str, way: str) -> Path:
    """Run these settings in runs/<name>/<way>, and return that folder."""
    (folder := RUNS / name).mkdir(parents=True, exist_ok=True)
    (file := folder / f"{way}.yaml").write_text(to_yaml(config))
    return train(file, f"{name}/{way}")


def train_ways(recipe: str, name: str, ways: Sequence[str], *settings: str) -> dict[str, Path]:
    """Train with no merge and in each of `ways`, and return the runs by way."""
    runs: dict[str, Path] = {}
    for way in ("none", *ways):
        config = configure(recipe, RUNS / name, way, settings)
        config.run.reuse = str(runs["none"]) if runs else None
        runs[way] = train_config(config, name, way)
    return runs
