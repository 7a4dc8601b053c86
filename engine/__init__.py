"""Generation: the scheduler that forks and joins threads, and the decoders that it drives."""
