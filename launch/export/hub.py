"""The Hugging Face Hub: a base model's licence, and uploading. The client finds the token."""

import glob
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten

from huggingface_hub import HfApi, ModelCard, get_token, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from forkwise.configs.schema import Export
from forkwise.data.loaders.rows import is_dataset
from forkwise.errors import UserError

OUR_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|model\.gguf")
_MODEL_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LICENCE = ("license", "license_name", "license_link")

_log = logging.getLogger(__name__)


def claim(settings: Export) -> list[str]:
    """Make the repository, or find that it may be written to. Returns the files that it has."""
    api, repo = HfApi(), settings.repo
    assert repo
    with _explained(f"cannot write to {repo}", "Check `hf auth whoami`, and the token's rights."):
        try:
            api.create_repo(repo, private=not settings.public)
            return []
        except HfHubHTTPError as error:
            if (status := error.response.status_code) not in (403, 409):
                raise
            try:
                api.auth_check(repo, write=True)
                found = api.model_info(repo)
            except HfHubHTTPError as second:
                missing = second.response.status_code in (404, 405, 501)
                if status == 409 and missing and not isinstance(second, RepositoryNotFoundError):
                    return []  # a mirror that lacks these routes
                raise (second if status == 409 else error) from None
    if found.private is False and not settings.public:
        raise UserError(f"{repo} is public. To upload to it, give --public or export.public=true")
    if found.private and settings.public:
        _log.warning("%s is private, and stays so until you change that on the Hub.", repo)
    return [file.rfilename for file in found.siblings or ()]


def upload(
    folder: Path, settings: Export, there: list[str], again: str, names: Collection[str]
) -> str:
    """Upload the files of `folder` that have these `names`, and return the repository's address.

    Weights that were `there` under other names go, since a loader might prefer them.
    """
    assert settings.repo
    stale = [name for name in there if OUR_WEIGHTS.fullmatch(name) and name not in names]
    api = HfApi()
    with _explained("the upload failed", f"Nothing is lost. To try again: {again}"):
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
    """A card's `base_model` and licence, from the card of the model that a run began with.

    A relative path looks like a Hub id from another directory, so a name is given only if the Hub
    or its cache knows it.
    """
    if base is None:
        return {}
    local = Path(base).exists() or not _MODEL_ID.fullmatch(base)
    try:
        path = Path(base, "README.md") if local else Path(hf_hub_download(base, "README.md"))
        card = ModelCard.load(path, ignore_metadata_errors=True).data.to_dict()
    except Exception:  # missing, unreachable or malformed: the caller says that it has no licence
        return {"base_model": base} if not local and _is_on_hub(base) else {}
    found = {key: card[key] for key in _LICENCE if isinstance(card.get(key), str)}
    if not local:
        found["base_model"] = base
    elif _is_on_hub(earlier := str(card.get("base_model", ""))):  # trainers write paths there too
        found["base_model"] = earlier
    if not re.match("https?://", link := found.pop("license_link", "")):
        link = f"https://huggingface.co/{base}/blob/main/{link}" if link and not local else ""
    return found | ({"license_link": link} if link else {})


def is_public_dataset(source: str) -> bool:
    """Whether a source of problems is a Hub dataset that anyone can see."""
    with suppress(Exception):  # what the Hub does not confirm stays private
        return is_dataset(source) and not HfApi().dataset_info(source.partition(":")[0]).private
    return False


def _is_on_hub(model: str) -> bool:
    with suppress(Exception):  # not an id, unknown or unreachable
        cached = isinstance(try_to_load_from_cache(model, "config.json"), str)
        return cached or HfApi().repo_exists(model)
    return False


@contextmanager
def _explained(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of the client, of its transport and of its uploader
        said = str(error) or type(error).__name__
        if token := get_token():
            said = said.replace(token, "[token]")
        raise UserError(f"{what}: {shorten(said, 400)} {advice}") from None
