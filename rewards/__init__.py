"""Answer checking, and the reward that weighs it against latency."""
