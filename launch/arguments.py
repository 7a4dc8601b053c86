"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Recipe = Annotated[str, Argument(help="A packaged recipe's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings, each as key=value.")]
Model = Annotated[str, Argument(help="A model folder or Hub id.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
TaskName = Annotated[str | None, Option("--task", help="The task that reads and judges a file.")]
RunDir = Annotated[Path, Argument(help="A run's folder.")]
ServerUrl = Annotated[
    str | None, Option("--server", help="Decode on this OpenAI-compatible completions server.")
]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="Chooses drawn problems and samples.")]
