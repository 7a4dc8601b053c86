"""Reading a base model's licence from the Hugging Face Hub, and uploading with the user's token."""

import glob
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten

from huggingface_hub import HfApi, ModelCard, get_token, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from forkwise.configs.hub_ids import parse_dataset_id, split_revision
from forkwise.configs.schema import Export
from forkwise.data.loaders.rows import is_dataset
from forkwise.errors import UserError

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|model\.gguf")
_MODEL_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_CARD = "README.md"
_LICENCE = ("license", "license_name", "license_link")

_log = logging.getLogger(__name__)


def prepare_repo(settings: Export) -> list[str]:
    """Create the repository or check that it is writable, and return the files that it has."""
    api, repo = HfApi(), settings.repo
    assert repo
    with _hub_errors(f"cannot write to {repo}", "Check `hf auth whoami`, and the token's rights."):
        try:
            api.create_repo(repo, private=not settings.public)
            return []
        except HfHubHTTPError as error:
            if (status := error.response.status_code) not in (403, 409):
                raise
            try:
                api.auth_check(repo, write=True)
                info = api.model_info(repo)
            except HfHubHTTPError as second:
                missing = second.response.status_code in (404, 405, 501)
                if status == 409 and missing and not isinstance(second, RepositoryNotFoundError):
                    return []  # a mirror that lacks these routes
                raise (second if status == 409 else error) from None
    if info.private is False and not settings.public:
        raise UserError(f"{repo} is public. To upload to it, give --public or export.public=true")
    if info.private and settings.public:
        _log.warning("%s is private, and stays so until you change that on the Hub.", repo)
    return [file.rfilename for file in info.siblings or ()]


def upload(
    folder: Path, settings: Export, remote_files: list[str], retry: str, names: Collection[str]
) -> str:
    """Upload the files of `folder` that have these `names`, and return the repository's address.

    Weights in `remote_files` under other names are deleted, since a loader might prefer them.
    """
    assert settings.repo
    stale = [name for name in remote_files if _WEIGHT_FILE.fullmatch(name) and name not in names]
    api = HfApi()
    with _hub_errors("the upload failed", f"Nothing is lost. To try again: {retry}"):
        api.upload_folder(
            repo_id=settings.repo,
            folder_path=folder,
            commit_message="Upload a model trained with forkwise",
            allow_patterns=list(map(glob.escape, names)),
            delete_patterns=stale or None,
        )
    if stale:
        _log.warning("These older weights are now only in the history: %s.", ", ".join(stale))
    return f"{api.endpoint}/{settings.repo}"


def lineage(base: str | None) -> dict[str, str]:
    """Read a card's `base_model` and licence from the card of the model that a run began with.

    A relative path looks like a Hub id from another directory, so a name is given only if the Hub
    or its cache knows it.
    """
    if base is None:
        return {}
    base, revision = split_revision(base)
    local = Path(base).exists() or not _MODEL_ID.fullmatch(base)
    try:
        path = f"{base}/{_CARD}" if local else hf_hub_download(base, _CARD, revision=revision)
        card = ModelCard.load(Path(path), ignore_metadata_errors=True).data.to_dict()
    except Exception:  # missing, unreachable or malformed: the caller says that it has no licence
        return {"base_model": base} if not local and _is_on_hub(base, revision) else {}
    metadata = {key: card[key] for key in _LICENCE if isinstance(card.get(key), str)}
    if not local:
        metadata["base_model"] = base
    elif _is_on_hub(ancestor := str(card.get("base_model", ""))):  # trainers write paths there too
        metadata["base_model"] = ancestor
    if not re.match("https?://", link := metadata.pop("license_link", "")):
        link = f"https://huggingface.co/{base}/blob/{revision}/{link}" if link and not local else ""
    return metadata | ({"license_link": link} if link else {})


def is_public_dataset(source: str) -> bool:
    """Whether a source of problems is a Hub dataset that anyone can see."""
    with suppress(Exception):  # what the Hub does not confirm stays private
        if is_dataset(source) and (dataset := parse_dataset_id(source)):
            return not HfApi().dataset_info(dataset.repo).private
    return False


def _is_on_hub(model: str, revision: str = "main") -> bool:
    with suppress(Exception):  # not an id, unknown or unreachable
        cached = isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str)
        return cached or HfApi().repo_exists(model)
    return False


@contextmanager
def _hub_errors(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its transport and its uploader each have their own
        message = str(error) or type(error).__name__
        if token := get_token():
            message = message.replace(token, "[token]")
        raise UserError(f"{what}: {shorten(message, 400)} {advice}") from None
