"""Training a recipe once for each way of merging, for smollm2.py and continual.py.

A way is a merge method, `none` for no merge, `twin` for the sequential twin, or `joint` for
training on all tasks at once. The stages that two ways have in common are trained only once.
"""

import json
import os
import shutil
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


def branch(source: Path, config: Config, count: int) -> None:
    """Start a new run folder from the first `count` stages and merges of the run in `source`."""
    target = Path(config.run.dir)
    if target.exists() or not (source / "summary.json").exists():
        return
    summary = json.loads((source / "summary.json").read_text())
    summary["stages"] = summary["stages"][:count]
    for part in ["initial", *(f"stages/{stage['name']}" for stage in summary["stages"])]:
        shutil.copytree(source / part, target / part, copy_function=os.link)
    (target / "traces").mkdir()
    for stage in summary["stages"]:
        if (traces := source / "traces" / f"{stage['name']}.jsonl").exists():
            shutil.copy(traces, target / "traces")
    shutil.copy(source / "metrics.jsonl", target)
    (target / "config.yaml").write_text(to_yaml(config))
    (target / "summary.json").write_text(json.dumps(summary))


def train_ways(recipe: str, name: str, extra_way: str, seed: int) -> dict[str, Path]:
    """Train with each method, with no merge and in `extra_way`, and return the runs by way."""
    (folder := RUNS / name).mkdir(parents=True, exist_ok=True)
    runs = {}
    for way in (*METHODS, "none", extra_way):
        config = configure(recipe, folder, way, seed)
        if way == "gcwm":  # on one delta it is the sum, so the two part at the second delta's merge
            branch(folder / "sum", config, 3 if config.model.name else 5)
        if way != "twin":
            branch(folder / METHODS[0], config, 1)
        (file := folder / f"{way}.yaml").write_text(to_yaml(config))
        runs[way] = train(file, f"{name}/{way}")
    return runs
