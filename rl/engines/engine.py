"""What the GRPO trainer needs from whatever samples its rollouts."""

from contextlib import AbstractContextManager
from typing import Protocol

from forkwise.engine.decoder import Decoder


class RolloutEngine(Protocol):
    # The cap on a token's importance weight. None if it samples from the trainer's own numbers.
    max_weight: float | None

    def decoder(self) -> AbstractContextManager[Decoder]:
        """Lend a decoder with the policy's current weights for one step. This is a collective."""

    def close(self) -> None:
        """Free the engine after the stage's last step, while the process group still exists."""
