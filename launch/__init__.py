"""Running a recipe: `pipeline.py` trains, merges and evaluates each stage in turn."""
