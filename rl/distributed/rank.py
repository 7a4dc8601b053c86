"""The rank of one process in a distributed job. Importing this needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A process's rank and the world size, in the whole job and on its own machine."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
