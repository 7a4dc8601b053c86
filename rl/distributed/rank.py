"""Where one process stands among those of a job. Importing this needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """Of one rank among all, and among those of its machine."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
