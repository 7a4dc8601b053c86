"""The OpenAI-compatible HTTP server behind `forkwise serve`."""
