"""Finding the final answer in a text, for replies and gold answers alike."""
