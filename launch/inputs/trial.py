"""Trying the teacher on a few rows, with the requests that the whole stage would send for them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from random import Random

from forkwise.configs.schema import Config, SftStage
from forkwise.errors import UserError
from forkwise.launch.inputs.collect import pools_to_trace
from forkwise.launch.inputs.fit import mark_misfits
from forkwise.launch.inputs.inherit import inherit_from_model
from forkwise.launch.inputs.sources import check_inputs
from forkwise.tasks.splits import choose_subset
from forkwise.tasks.synthesis.synthesize import write_drafts
from forkwise.tasks.synthesis.teacher.teaching import Teaching, teach


@dataclass(frozen=True)
class Trial:
    stage: str
    teaching: Teaching
    all_rows: int  # of the stage

    def estimate(self) -> tuple[int, int]:
        """The prompt and the completion tokens that all rows would take at the trial's rate."""
        sent, saved = self.teaching.sent, self.teaching.saved
        scale = self.all_rows / len(self.teaching.rows)
        return (
            round(scale * (sent.prompt_tokens + saved.prompt_tokens)),
            round(scale * (sent.completion_tokens + saved.completion_tokens)),
        )


def try_teacher(config: Config, unset: Collection[str], rows: int) -> Iterator[Trial]:
    """Teach a seeded sample of each teacher stage's rows. Only the teacher's cache is written."""
    stages = config.stages.items()
    names = [n for n, stage in stages if isinstance(stage, SftStage) and stage.traces == "teacher"]
    if not names:
        raise UserError("--try is for a teacher: set stages.<name>.traces=teacher and teacher.url")
    sources, _ = check_inputs(config)
    pools = pools_to_trace(config, sources, (), inherit_from_model(config, unset))
    for name in names:
        ((label, pool),) = pools[name].items()
        task, rules = sources[label].held_out.task, config.threads
        # All are drafted, since each trace that a task writes moves the generator on.
        pool = mark_misfits(name, pool, rules, begun=False)
        drafts = write_drafts(task, pool, 0, rules, Random(f"{config.seed}/{name}"))
        sample = choose_subset(drafts, rows, config.seed, "sample")
        yield Trial(name, teach(task, sample, config.teacher, rules, name), len(drafts))
