"""Making traces for SFT: from a task, from a teacher, or from the model itself."""
