"""The command line, the stage pipeline and the run folder."""
