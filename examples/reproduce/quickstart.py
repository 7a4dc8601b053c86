"""Train the quickstart, and check that the reward taught it when and how wide to spawn.

Each seed trains in runs/quickstart-<seed>. The figures go to results/quickstart.json.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from experiment import (
    Figures,
    Goals,
    argument_parser,
    read_stages,
    train,
    trained_questions,
    training_figures,
    write_results,
)
from oracle import best_response

from forkwise import Problem, Reasoner, Response
from forkwise.configs.schema import Latency

SCORED_STAGES = "base", "sft", "sft-merged", "grpo-merged"
_HEADLINE = {
    "base": "Sequential base",
    "sft-merged": "After SFT",
    "grpo-merged": "After GRPO",
    "oracle": "Best possible plans",
}


@dataclass(frozen=True)
class Behaviour:
    """How a model answers. A hard problem has two or more heavy terms, and an easy one has none."""

    accuracy: float
    critical_path: float
    total_tokens: float
    spawns: float
    spawns_on_hard: float
    spawns_on_easy: float
    separates_heavy: float  # the share of hard problems with the heavy terms in separate threads

    def is_selective(self) -> bool:
        return self.spawns_on_hard >= 0.9 and self.spawns_on_easy <= 0.15


@dataclass(frozen=True)
class Learning:
    """What one run learned, measured on one list of test problems."""

    problems: int
    stages: dict[str, Behaviour]  # by the stage's name, and "oracle" for the best plans
    held_out: bool

    def goals(self) -> Goals:
        base, final, oracle = (self.stages[name] for name in ("base", "grpo-merged", "oracle"))
        return {
            "No test problem is in the SFT data.": self.held_out,
            "The base model never spawns.": not base.spawns,
            "The final model is at least 97% accurate.": final.accuracy >= 0.97,
            "Its critical path is within 5% of that of the best plans.": (
                abs(final.critical_path / oracle.critical_path - 1) <= 0.05
            ),
            "Its critical path is at least 18% below the base model's.": (
                final.critical_path <= 0.82 * base.critical_path
            ),
            "It spawns on at least 90% of hard problems and at most 15% of easy ones.": (
                final.is_selective()
            ),
            "It puts the heavy terms in separate threads in at least 80% of hard problems.": (
                final.separates_heavy >= 0.8
            ),
            "Before GRPO, the model was not that selective.": not any(
                self.stages[name].is_selective() for name in ("sft", "sft-merged")
            ),
        }


def is_right(response: Response) -> bool:
    """Judge an answer to a `powers` problem, without trusting the task's own answer or checker."""
    total = sum(int(b) ** int(e) for b, e in re.findall(r"(\d+)\^(\d+)", response.question))
    last_number = re.findall(r"\d+", response.text)[-1:]
    modulus = int(response.question.rpartition("mod ")[2])
    return response.status == "complete" and last_number == [str(total % modulus)]


def heavy_labels(question: str) -> set[str]:
    return {label for label, e in re.findall(r"([A-Z]) \d+\^(\d+)", question) if int(e) >= 6}


def separates_heavy(response: Response) -> bool:
    heavy = heavy_labels(response.question)
    threads = re.findall(r"<thread>(.*?)</thread>", response.text)
    held = [heavy & set(re.findall(r"[A-Z]", thread)) for thread in threads]
    return all({label} in held for label in heavy)


def behaviour(responses: Sequence[Response]) -> Behaviour:
    hard = [r for r in responses if len(heavy_labels(r.question)) >= 2]
    easy = [r for r in responses if not heavy_labels(r.question)]
    return Behaviour(
        accuracy=fmean(map(is_right, responses)),
        critical_path=fmean(r.critical_path for r in responses),
        total_tokens=fmean(r.total_tokens for r in responses),
        spawns=fmean(bool(r.widths) for r in responses),
        spawns_on_hard=fmean(bool(r.widths) for r in hard),
        spawns_on_easy=fmean(bool(r.widths) for r in easy),
        separates_heavy=fmean(map(separates_heavy, hard)),
    )


def measure(run: Path) -> tuple[Learning, Learning]:
    """Measure a run on the answers to its test problems that it stored."""
    stages = read_stages(run)
    problems = [rollout.problem for rollout in stages["grpo-merged"].rollouts]
    drawn = {name: [r.response for r in stages[name].rollouts] for name in SCORED_STAGES}
    return learnings(run, problems, drawn)


def learnings(
    run: Path, problems: Sequence[Problem], drawn: dict[str, list[Response]]
) -> tuple[Learning, Learning]:
    """Measure each stage's answers to problems as they were drawn, and without the repeats.

    The simplest questions are drawn many times, so the goals must hold on both lists.
    """
    vocabulary = Reasoner(run / "model").vocabulary
    drawn["oracle"] = [best_response(problem, vocabulary, Latency()) for problem in problems]
    distinct = {name: [*{r.question: r for r in drawn[name]}.values()] for name in drawn}
    held_out = not trained_questions(run) & {problem.question for problem in problems}

    def learning(responses: dict[str, list[Response]]) -> Learning:
        behaviours = {name: behaviour(each) for name, each in responses.items()}
        return Learning(len(responses["base"]), behaviours, held_out)

    return learning(drawn), learning(distinct)


def seed_figures(run: Path, drawn: Learning, distinct: Learning) -> Figures:
    return {
        "problems": drawn.problems,
        "distinct_problems": distinct.problems,
        **{
            f"{name}/{key}": value
            for name in _HEADLINE
            for key, value in asdict(drawn.stages[name]).items()
        },
        **training_figures(read_stages(run)),
        "meets_goals": all(drawn.goals().values()) and all(distinct.goals().values()),
    }


def mean_figures(behaviours: Sequence[Behaviour]) -> Figures:
    return {key: fmean(getattr(b, key) for b in behaviours) for key in asdict(behaviours[0])}


def main(seeds: list[int]) -> int:
    runs = {seed: train("quickstart", f"quickstart-{seed}", f"seed={seed}") for seed in seeds}
    measured = {seed: measure(run) for seed, run in runs.items()}
    tables = {
        "headline": {
            title: mean_figures([drawn.stages[name] for drawn, _ in measured.values()])
            for name, title in _HEADLINE.items()
        },
        "seeds": {f"Seed {seed}": seed_figures(runs[seed], *measured[seed]) for seed in seeds},
    }
    each = [learning.goals() for pair in measured.values() for learning in pair]
    goals = {goal: all(met[goal] for met in each) for goal in each[0]}
    return write_results("quickstart", seeds, tables, goals, ["--seeds", *map(str, seeds)])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sys.exit(main(parser.parse_args().seeds))
