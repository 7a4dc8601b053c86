"""An export's files: the final model in the export's dtype, the model card and any GGUF file."""

import logging
from collections.abc import Collection
from pathlib import Path

from forkwise.configs.schema import Config, Export
from forkwise.console import console, quiet_libraries
from forkwise.launch.export.check import check_reload
from forkwise.launch.export.privacy import remove_private_values
from forkwise.models.metadata import read_metadata
from forkwise.report.record import RunRecord
from forkwise.storage.files import copy_files

_log = logging.getLogger(__name__)


def check_base_for_gguf(config: Config) -> None:
    """Refuse a run whose model could not be written as GGUF, before it trains."""
    from forkwise.launch.planner.search import model_config
    from forkwise.models.gguf import check_gguf
    from forkwise.models.gguf_tokenizer import gguf_tokenizer
    from forkwise.models.load import load_vocabulary

    assert config.model.name
    check_gguf(architecture := model_config(config))
    gguf_tokenizer(load_vocabulary(config.model.name, architecture))


def export_dtype(model: Path, settings: Export) -> str:
    """Name the dtype of a final model's export, which by default is that of its base."""
    return read_metadata(model).base_dtype if settings.dtype == "auto" else settings.dtype


def copy_in_dtype(model: Path, names: Collection[str], target: Path, dtype: str) -> None:
    """Copy the named files of a float32 model, with its weights rounded to `dtype`."""
    if dtype == "float32":
        copy_files(model, names, target)
        return
    from forkwise.launch.export.weights import write_rounded

    quiet_libraries()
    copy_files(model, [name for name in names if ".safetensors" not in name], target)
    write_rounded(model, target, dtype)
    console.print(f"the export is rounded to {dtype}, and {model} keeps float32")


def complete_export(copy: Path, final: Path, record: RunRecord, settings: Export) -> None:
    """Check `copy`, which holds the `final` model, and add the card and any GGUF."""
    from forkwise.models import load
    from forkwise.report.card import model_card

    quiet_libraries()
    vocabulary = load.load_vocabulary(copy, load.load_model_config(copy))
    load.write_stop_tokens(copy, vocabulary)  # an older run has only the base model's
    load.suppress_forks(copy, vocabulary)
    remove_private_values(copy)
    check_reload(copy, record, export_dtype(copy, settings), final)
    if settings.gguf:
        from forkwise.models.gguf import write_gguf

        write_gguf(*load.load_model(copy, None), copy / "model.gguf")
    if not record.stages[-1].summary["eval"]["spawn_rate"]:
        _log.warning("The model forks on none of its test problems, and its card says so.")
    metadata = _lineage(record.config.model.name, settings)
    card = model_card(record, settings, metadata, _public_datasets(record.config), vocabulary.ends)
    (copy / "README.md").write_text(card, encoding="utf-8")


def _lineage(base_model: str | None, settings: Export) -> dict[str, str]:
    from forkwise.launch.export.hub import lineage

    metadata = lineage(base_model)
    if settings.license:
        metadata = {key: value for key, value in metadata.items() if key == "base_model"}
        metadata["license"] = settings.license
    if "license" not in metadata:
        _log.warning("The card names no licence, since no base model gives one: see --license.")
    return metadata


def _public_datasets(config: Config) -> set[str]:
    from forkwise.launch.export.hub import is_public_dataset

    tested = config.tasks_of([*config.stages][-1]).values()
    sources = {task.test or task.train for task in tested}
    return {source for source in sources if source and is_public_dataset(source)}
