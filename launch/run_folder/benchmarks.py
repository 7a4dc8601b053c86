"""Where a run keeps its answers to benchmarks, and which benchmarks it has yet to be scored on.

A file's name has a hash of all that its answers depend on. A changed benchmark or a further
trained model therefore gets a new file, and no answer is ever overwritten or taken for another's.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from forkwise.configs.schema import Config
from forkwise.data.response import Row
from forkwise.launch.run_folder.fingerprints import code_digests, full_digest
from forkwise.launch.run_folder.folder import RunFolder, with_merges
from forkwise.tasks.held_out import BenchmarkSet

INITIAL = "initial"  # the starting model, as a baseline


def final_name(config: Config) -> str:
    return with_merges(config.stages)[-1]


def model_named(folder: RunFolder, name: str) -> Path:
    return folder.initial_model if name == INITIAL else folder.stage_model(name)


def answer_files(
    config: Config, folder: RunFolder, label: str, benchmark: BenchmarkSet
) -> dict[str, str]:
    """Name the file of answers within the run, for the final model and then for any baseline."""
    settings, problems = config.benchmarks[label], benchmark.problems
    judge = [Path(settings.task).name, settings.options, [*code_digests([settings.task]).values()]]
    terms = [full_digest(problems.test), judge, asdict(benchmark.sampling), config.seed]
    # A model from scratch starts with random weights, which are no baseline.
    names = [final_name(config), *[INITIAL] * bool(settings.baseline and config.model.name)]
    files = {}
    for name in names:
        key = json.dumps([folder.digests(model_named(folder, name)), terms], sort_keys=True)
        digest = hashlib.sha256(key.encode()).hexdigest()[:8]
        files[name] = f"benchmarks/{label}/{name}-{digest}.jsonl"
    return files


def stored_scores(config: Config, folder: RunFolder) -> dict[str, Row]:
    """Return the final model's score on each benchmark that it has answered."""
    return dict(folder.finished()[final_name(config)].get("benchmarks", {}))


def unscored_benchmarks(
    config: Config, folder: RunFolder, benchmarks: Mapping[str, BenchmarkSet]
) -> list[str]:
    """List the benchmarks that lack a current score or its answers, once all stages are merged."""
    scores = stored_scores(config, folder)

    def is_scored(label: str) -> bool:
        sides = [scores[label], *scores[label].get("baselines", {}).values()]
        files = [*answer_files(config, folder, label, benchmarks[label]).values()]
        is_current = [side["rollouts"] for side in sides] == files
        return is_current and all((folder.root / file).exists() for file in files)

    return [label for label in benchmarks if label not in scores or not is_scored(label)]
