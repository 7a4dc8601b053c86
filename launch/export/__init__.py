"""Exporting a run's final model, to a folder and to the Hugging Face Hub."""
