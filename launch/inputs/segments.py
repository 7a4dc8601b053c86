"""The problems of a stage whose `steps` were raised: those that it had, and then new ones."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from forkwise.configs.schema import Config, SftStage
from forkwise.data.problems import Problem
from forkwise.data.trace import Tag
from forkwise.launch.inputs.collect import Collected
from forkwise.launch.inputs.sources import Source
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.segments import Segment, known_steps, raised_stage, read_segments
from forkwise.rl.checkpoint import read_progress
from forkwise.tasks.held_out import digest_of


def earlier_segments(config: Config, folder: RunFolder) -> dict[str, list[Segment]]:
    """Return the recorded segments of the begun stages, and the one that a raise now ends."""
    begun = folder.begun()
    segments = {name: rows for name, rows in read_segments(folder).items() if name in begun}
    if name := raised_stage(config, folder):
        steps = done = known_steps(folder, name)
        if name not in folder.finished():
            done = len(read_progress(folder.checkpoints(name)).metrics)
        rows = segments.setdefault(name, [])
        # A kill may have come between the record of this very raise and that of its settings.
        if rows and rows[-1].steps == steps:
            rows[-1] = replace(rows[-1], done=done)
        elif not rows or rows[-1].done < done:  # a raise that saved no step leaves no segment
            rows.append(Segment(steps, done))
    return segments


def extend_problems(
    config: Config,
    sources: Mapping[str, Source],
    collected: Collected,
    name: str,
    segments: Sequence[Segment],
    collect: Callable[[Config], Collected],
) -> list[Segment]:
    """Put each segment's problems before the later ones, and return the segments with their data.

    Only generated problems depend on `steps`. They are made again as each segment had them, which
    also shows whether the task still makes the same ones.
    """
    stage, own = config.stages[name], [sources[label] for label in config.tasks_of(name)]
    is_generated = any(source.problems.draws_training_problems() for source in own)
    if not is_generated or (isinstance(stage, SftStage) and stage.traces != "task"):
        return [replace(each, data=collected.digests[name]) for each in segments]
    tests = [problem for source in own for problem in source.held_out.test]
    problems: list[Problem] = []
    measured = []
    for each in segments:
        alone = replace(config, stages={name: replace(stage, steps=each.steps)})
        problems += _beyond(collect(alone).train[name], problems)
        data = digest_of(chain(problems, tests))
        measured.append(replace(each, data=data, problems=len(problems)))
    collected.train[name] = problems + _beyond(collected.train[name], problems)
    collected.digests[name] = digest_of(chain(collected.train[name], tests))
    if synthesis := collected.syntheses.get(name):
        forked = sum(Tag.THREAD in problem.text for problem in collected.train[name])
        collected.syntheses[name] = replace(synthesis, traces=collected.train[name], forked=forked)
    return measured


def _beyond(problems: Sequence[Problem], known: Sequence[Problem]) -> list[Problem]:
    """Return the problems without the first copy of each `known` one, however its trace goes."""
    left = Counter(problem.turns() for problem in known)
    new = []
    for problem in problems:
        left[problem.turns()] -= 1
        if left[problem.turns()] < 0:
            new.append(problem)
    return new
