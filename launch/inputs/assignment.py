"""The problems that a teacher is given, of which its stage's traces show only those it solved."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from forkwise.configs.schema import Config
from forkwise.data.problems import Problem
from forkwise.launch.inputs.collect import pools_to_trace
from forkwise.launch.inputs.sources import Source
from forkwise.launch.run_folder.dependencies import has_teacher
from forkwise.launch.run_folder.fingerprints import full_digest


@dataclass(frozen=True)
class Assignment:
    digest: str
    count: int
    hashes: frozenset[int]  # of each problem's conversation

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> Self:
        hashes = frozenset(hash(problem.turns()) for problem in problems)
        return cls(full_digest(problems), len(problems), hashes)

    def accounts_for(self, traces: Iterable[Problem], count: int) -> bool:
        """Whether these traces can be what was kept of `count` such problems."""
        return count == self.count and all(hash(trace.turns()) in self.hashes for trace in traces)


def assignments(
    config: Config, sources: Mapping[str, Source], begun: Collection[str], unset: Collection[str]
) -> dict[str, Assignment]:
    """Describe what each stage that has not `begun` gives its teacher, or would if not reused."""
    names = [n for n, stage in config.stages.items() if has_teacher(stage) and n not in begun]
    pools = pools_to_trace(config, sources, begun, unset) if names else {}
    return {name: Assignment.of(*pools[name].values()) for name in names}
