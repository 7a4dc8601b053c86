"""Adopting a run folder of release 0.1, which kept no record of the files that it wrote.

A file is adopted only where its content shows that forkwise wrote it. The rest is the user's.
"""

from collections.abc import Sequence
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from forkwise.configs.load import STORED_SECTIONS
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.files import model_files
from forkwise.rl.checkpoint import checkpoint_output, latest_checkpoint
from forkwise.storage.manifest import ITSELF, digest
from forkwise.storage.ownership import Output


def is_legacy_run(folder: RunFolder) -> bool:
    """Whether a folder without records is a run's, and not one with a copy of a run's config."""
    if not _has_every_setting(folder.config):
        return False
    if any(path.exists() for path in (folder.summary, folder.initial_model, folder.metrics)):
        return True
    only_traces = folder.traces.is_dir() and not folder.model.exists()  # as `synth` leaves it
    named = Path(folder.stored_config().run.dir).name
    return only_traces and named in (folder.root.resolve().name, "")


def adopt_run(folder: RunFolder) -> None:
    """Record, once, the files that the run may still replace. Later files are the user's."""
    if (config := folder.output(folder.config)).record.exists() or not is_legacy_run(folder):
        return
    finished, begun = folder.finished(), folder.begun()
    if not begun:
        _adopt(folder.output(folder.summary))
        _adopt(folder.output(folder.initial_model), model_files(folder.initial_model))
    for name in folder.planned():
        if checkpoint := latest_checkpoint(checkpoints := folder.checkpoints(name)):
            files = ["progress.json", *(path.name for path in checkpoint.glob("*.*.safetensors"))]
            _adopt(checkpoint_output(checkpoints, int(checkpoint.name)), files)
        if name in finished and finished[name]["eval"] is None:
            _adopt(folder.output(folder.rollouts(name)))
    if merge := interrupted_merge(folder):
        _adopt(folder.output(folder.stage_model(merge)), model_files(folder.stage_model(merge)))
        for path in folder.conflict_report(merge):
            _adopt(folder.output(path))
    page = folder.report.read_bytes() if folder.report.is_file() else b""
    if b": forkwise report</title>" in page and page.endswith(b"</script>\n</body>\n</html>\n"):
        _adopt(folder.output(folder.report))
    # The config's record marks the folder as adopted, so it comes last, and even if it is empty.
    config.adopt([ITSELF] * _is_as_dumped(folder.config))


def interrupted_merge(folder: RunFolder) -> str | None:
    """Return the next stage if it is a merge, whose partial output can be computed again."""
    following = folder.planned()[len(folder.finished()) :]
    return following[0] if len(following) % 2 else None


def adopt_copies(folder: RunFolder, copy: Path, models: Sequence[Path]) -> None:
    """Adopt the files of `copy` that are the same, byte for byte, in one of the run's `models`."""
    if (output := folder.output(copy)).record.exists():
        return

    def is_copied(name: str) -> bool:
        return any(output.holds(name, digest(m / name)) for m in models if (m / name).is_file())

    _adopt(output, [*filter(is_copied, model_files(copy))])


def adopt_slurm_recipe(recipe: Output, script: Path) -> None:
    """Adopt the recipe beside a Slurm script, but not the script, whose edits cannot be seen."""
    ours = script.is_file() and b"#SBATCH --job-name=forkwise-" in script.read_bytes()
    if ours and _is_as_dumped(recipe.path):
        _adopt(recipe)


def _adopt(output: Output, names: Sequence[str] = (ITSELF,)) -> None:
    if names and output.path.exists() and not output.record.exists():
        output.adopt(names)


def _has_every_setting(config: Path) -> bool:
    try:
        values = yaml.safe_load(config.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(values, dict) and values.keys() >= STORED_SECTIONS


def _is_as_dumped(config: Path) -> bool:
    """Whether a config is exactly as OmegaConf writes it, with no comment or manual layout."""
    if not _has_every_setting(config):
        return False
    try:
        return config.read_bytes() == OmegaConf.to_yaml(OmegaConf.load(config)).encode()
    except OmegaConfBaseException:
        return False
