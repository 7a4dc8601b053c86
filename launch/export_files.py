"""What an export adds to a copy of the final model, and what it takes out."""

import logging
from pathlib import Path

from forkwise.configs.schema import Config, Export
from forkwise.launch.console import quiet_libraries
from forkwise.launch.export_check import check_reload
from forkwise.report.record import RunRecord

_log = logging.getLogger(__name__)


def check_base_for_gguf(config: Config) -> None:
    """Refuse a run whose model could not be written as GGUF, before it trains."""
    from forkwise.engine.gguf_file import check_gguf
    from forkwise.launch.planning import model_config

    check_gguf(model_config(config))


def complete_export(copy: Path, evaluated: Path, record: RunRecord, settings: Export) -> None:
    """Check `copy`, which holds the final model's files, and add the card and any GGUF."""
    from forkwise.engine.folder import load_model, load_model_config, load_vocabulary
    from forkwise.launch import hub
    from forkwise.report.card import model_card

    quiet_libraries()
    metadata = hub.lineage(record.config.model.name)
    if settings.license:
        metadata = {key: value for key, value in metadata.items() if key == "base_model"}
        metadata["license"] = settings.license
    if "license" not in metadata:
        _log.warning("The card names no licence, since no base model gives one: see --license.")
    example = check_reload(copy, record)
    if settings.gguf:
        from forkwise.engine.gguf_file import write_gguf

        write_gguf(*load_model(copy), copy / "model.gguf")
    ends = load_vocabulary(copy, load_model_config(copy)).ends
    card = model_card(record, settings.repo or ".", metadata, example, ends, gguf=settings.gguf)
    (copy / "README.md").write_text(card, encoding="utf-8")
