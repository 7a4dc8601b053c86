"""Model set-up, SFT and GRPO on TRL, and sharding."""
