"""Run a recipe once for each way of merging. What the runs have in common is trained only once.

Usage: python .ci/compare_merges.py smollm2|continual DIR [key=value ...] [WAY ...]

A way is a merge method, `none`, and `twin` for smollm2 or `joint` for continual. All by default.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from forkwise.configs.load import load_config, to_yaml
from forkwise.configs.schema import Config

METHODS = ("gcwm-protect", "sum", "gcwm", "ties")
WAYS = {"smollm2": (*METHODS, "none", "twin"), "continual": (*METHODS, "none", "joint")}


def configure(recipe: str, folder: Path, way: str, settings: list[str]) -> Config:
    merging = [f"merge.method={way}"] if way in METHODS else ["merge.method=sum", "merge.step=1"]
    twin = ["threads.max_width=1"] if way == "twin" else []
    halved = "eval.subset=first"  # ways with no step of `auto` score the others' half of `prose`
    config = load_config(recipe, [halved, *settings, *merging, *twin, f"run.dir={folder / way}"])
    if way == "joint":  # the steps of all the later stages, on all their tasks at once
        (name, base), *later = config.stages.items()
        joint = later[0][1]
        joint.tasks, joint.steps = base.tasks, sum(stage.steps for _, stage in later)
        config.stages = {name: base, "joint": joint}
    return config


def branch(source: Path, config: Config, count: int) -> None:
    """Begin a run with the first `count` entries of another's summary."""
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


def main(recipe: str, folder: Path, words: list[str]) -> None:
    settings = [word for word in words if "=" in word]
    folder.mkdir(parents=True, exist_ok=True)
    for way in [word for word in words if word not in settings] or WAYS[recipe]:
        config = configure(recipe, folder, way, settings)
        if way == "gcwm":  # of one delta it is the sum, so the two part at the second delta's merge
            branch(folder / "sum", config, 3 if config.model.name else 5)
        if way != "twin":
            branch(folder / METHODS[0], config, 1)
        (file := folder / f"{way}.yaml").write_text(to_yaml(config))
        subprocess.run([sys.executable, "-m", "forkwise", "run", file], check=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
