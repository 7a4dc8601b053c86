"""Training on several ranks: collectives, ZeRO, and gathering sharded weights."""
