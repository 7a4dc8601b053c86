"""The offline HTML report of a run, and its charts."""
