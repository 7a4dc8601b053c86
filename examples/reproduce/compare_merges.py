"""Training a recipe once for each way of merging, for smollm2.py and continual.py.

A way is a merge method, `none` for no merge, `twin` for the sequential twin, or `joint` for
training on all tasks at once. Each takes the stages that it has in common with the first way.
"""

from pathlib import Path

from experiment import RUNS, train

from forkwise.configs.load import load_config, to_yaml
from forkwise.configs.schema import Config

METHODS = ("gcwm-protect", "sum", "gcwm", "ties")
TITLES = {method: f"`{method}`" for method in METHODS} | {
    "none": "No merge",
    "twin": "Sequential twin",
    "joint": "Joint training",
}


def configure(recipe: str, folder: Path, way: str, seed: int) -> Config:
    """Return the recipe's settings for one way of merging."""
    merging = [f"merge.method={way}"] if way in METHODS else ["merge.method=sum", "merge.step=1"]
    twin = ["threads.max_width=1"] if way == "twin" else []
    # A step of `auto` takes half of `prose` for validation. This tests every way on the other half.
    halved = "eval.subset=first"
    config = load_config(
        recipe, [halved, f"seed={seed}", *merging, *twin, f"run.dir={folder / way}"]
    )
    if way == "joint":  # one stage takes the steps and the tasks of all the later stages
        (name, base), *later = config.stages.items()
        joint = later[0][1]
        joint.tasks, joint.steps = base.tasks, sum(stage.steps for _, stage in later)
        config.stages = {name: base, "joint": joint}
    return config


def train_ways(recipe: str, name: str, extra_way: str, seed: int) -> dict[str, Path]:
    """Train with each method, with no merge and in `extra_way`, and return the runs by way."""
    (folder := RUNS / name).mkdir(parents=True, exist_ok=True)
    runs: dict[str, Path] = {}
    for way in (*METHODS, "none", extra_way):
        config = configure(recipe, folder, way, seed)
        if way not in (METHODS[0], "twin"):
            config.run.reuse = str(runs[METHODS[0]])
        (file := folder / f"{way}.yaml").write_text(to_yaml(config))
        runs[way] = train(file, f"{name}/{way}")
    return runs
