"""The steps of the pipeline, each of which writes its result to the run folder."""
