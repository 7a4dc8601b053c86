"""The `synth` command."""

from forkwise.cli.options import Overrides, Recipe
from forkwise.configs.load import given_keys, load_config
from forkwise.console import console
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.run import inherit_settings
from forkwise.launch.run_folder.resume import check_run, open_run
from forkwise.stdout import result_stream


def synth(recipe: Recipe, overrides: Overrides = None) -> None:
    """Write only the traces of a recipe's SFT stages, and print their paths."""
    config = load_config(recipe, overrides or ())
    unset = inherit_settings(config, given_keys(recipe, overrides or ()))
    inputs = gather_inputs(config, check_run(config), unset)
    with open_run(config, inputs, training=False) as folder:
        for name, stage in config.stages.items():
            if folder.trace_file(name).exists():
                print(folder.trace_file(name), file=result_stream())
            elif stage.kind == "sft":
                console.print(f"{name}: its traces come from the model, when `run` gets to it")
