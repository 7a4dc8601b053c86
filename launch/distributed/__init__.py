"""Starting and watching the processes of a run, on one machine or several."""
