"""`python -m forkwise`, which is the form that launchers take."""

from forkwise.launch.cli import main

main()
