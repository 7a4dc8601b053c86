"""The spawn/join scheduler and the decoder that runs a local model."""
