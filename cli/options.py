"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Recipe = Annotated[str, Argument(help="A packaged recipe's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings to override, each as key=value.")]
Model = Annotated[str, Argument(help="A model folder or Hub id.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
TaskName = Annotated[str | None, Option("--task", help="The task that reads and judges a file.")]
RunDir = Annotated[Path, Argument(help="A run's folder.")]
ServerUrl = Annotated[str | None, Option("--server", help="Decode on an OpenAI-compatible server.")]
BatchSize = Annotated[int, Option(min=1, help="How many answers to decode at once.")]
TopP = Annotated[
    float, Option(help="Sample from the likeliest tokens that hold this share of the probability.")
]
TopK = Annotated[
    int, Option(min=0, help="Sample from this many of the likeliest tokens; 0 is all.")
]
Seed = Annotated[int, Option(min=0, max=2**31, help="The seed for choosing problems and sampling.")]
