"""Check that a quickstart run learned when and how wide to spawn, and learned it from the reward.

Usage: python .ci/check_learning.py RUN_DIR
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import AutoTokenizer

from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.trace import critical_path
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.tasks.builtin.powers import Powers

Row = dict[str, Any]


@dataclass(frozen=True)
class Behaviour:
    accuracy: float
    path: float
    spawns_on_heavy: float  # problems with two or more heavy terms
    spawns_on_light: float  # problems with none
    separates_heavy: float  # of the former: every heavy term in a thread, and no two in one

    def is_selective(self) -> bool:
        return self.spawns_on_heavy >= 0.9 and self.spawns_on_light <= 0.15


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def heavy_labels(row: Row) -> set[str]:
    return {label for label, e in re.findall(r"([A-Z]) \d+\^(\d+)", row["question"]) if int(e) >= 6}


def is_right(row: Row) -> bool:
    """Worked out here, so as not to rest on the task's own answers or checker."""
    total = sum(int(b) ** int(e) for b, e in re.findall(r"(\d+)\^(\d+)", row["question"]))
    return row["status"] == "complete" and re.findall(r"\d+", row["text"])[-1] == str(total % 11)


def separates_heavy(row: Row) -> bool:
    heavy = heavy_labels(row)
    threads = re.findall(r"<thread>(.*?)</thread>", row["text"])
    held = [heavy & set(re.findall(r"[A-Z]", thread)) for thread in threads]
    return all({label} in held for label in heavy)


def behaviour(rows: list[Row]) -> Behaviour:
    heavy = [row for row in rows if len(heavy_labels(row)) >= 2]
    light = [row for row in rows if not heavy_labels(row)]
    return Behaviour(
        accuracy=fmean(map(is_right, rows)),
        path=fmean(row["critical_path"] for row in rows),
        spawns_on_heavy=fmean(bool(row["widths"]) for row in heavy),
        spawns_on_light=fmean(bool(row["widths"]) for row in light),
        separates_heavy=fmean(map(separates_heavy, heavy)),
    )


def oracle_path(rows: list[Row], model: Path) -> float:
    vocabulary = ModelVocabulary(AutoTokenizer.from_pretrained(model))
    return fmean(
        min(
            critical_path(parse(text, vocabulary))
            for text in Powers().every_trace(Problem(row["question"], row["answer"]))
        )
        for row in rows
    )


def check(run: Path, rows: dict[str, list[Row]]) -> bool:
    names = list(rows)
    base, sft, before_rl, final = results = [behaviour(rows[name]) for name in names]
    oracle = oracle_path(rows["grpo-merged"], run / "model")
    trained = {row["question"] for path in run.glob("traces/*.jsonl") for row in read_rows(path)}

    print("stage        accuracy   path  spawns: heavy  light  separates heavy")
    for name, b in zip(names, results, strict=True):
        print(
            f"{name:<12} {b.accuracy:8.1%} {b.path:6.1f} {b.spawns_on_heavy:14.1%}"
            f" {b.spawns_on_light:6.1%} {b.separates_heavy:16.1%}"
        )
    print(f"{'oracle':<21} {oracle:6.1f}")
    goals = {
        "test problems are held out": not trained & {row["question"] for row in rows["base"]},
        "the base is sequential": not any(row["widths"] for row in rows["base"]),
        "at least 97% accurate": final.accuracy >= 0.97,
        "within 5% of the oracle's path": abs(final.path / oracle - 1) <= 0.05,
        "at least 18% below the base's path": final.path <= 0.82 * base.path,
        "spawns on 90% of heavy problems and at most 15% of light ones": final.is_selective(),
        "separates the heavy terms in 80% of them": final.separates_heavy >= 0.8,
        "was not selective before RL": not sft.is_selective() and not before_rl.is_selective(),
    }
    return report(goals)


def report(goals: dict[str, bool]) -> bool:
    for goal, met in goals.items():
        print("met:   " if met else "MISSED:", goal)
    return all(goals.values())


def main(run: Path) -> int:
    """The simplest questions are drawn many times, so the goals must also hold without repeats."""
    names = ("base", "sft", "sft-merged", "grpo-merged")
    drawn = {name: read_rows(run / "stages" / name / "rollouts.jsonl") for name in names}
    distinct = {name: list({r["question"]: r for r in drawn[name]}.values()) for name in names}
    passed = True
    for title, rows in (("problems as drawn", drawn), ("distinct problems", distinct)):
        print(f"\n{len(rows['base'])} {title}")
        passed &= check(run, rows)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
