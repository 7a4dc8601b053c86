"""Loading a model and running its forward pass, for the trainer and the sampler alike."""
