"""Files that a Hub repository may lack, such as settings. An outage must not pass for that."""

from collections.abc import Iterable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from packmul._base.imports import import_optional
from packmul._base.text import cause_of
from packmul._native import Error


def import_hub() -> Any:
    return import_optional("huggingface_hub", "loading from the Hub")


def is_offline(options: Mapping[str, Any]) -> bool:
    return bool(options.get("local_files_only") or import_hub().is_offline_mode())


def fetch_if_there(repository: str, names: Iterable[str], options: Mapping[str, Any]) -> list[Path]:
    """Those of the files that it has. Offline by choice, a cache that cannot tell is complete."""
    hub, paths = import_hub(), []
    for name in names:
        is_there = cache_says_exists(repository, name, options)
        # Without a network, the client would retry each absent file for half a minute.
        if is_there is False and not options.get("force_download"):
            continue
        try:
            paths.append(Path(hub.hf_hub_download(repository, name, **options)))
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the header by which the client knows it.
            answer = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if answer != HTTPStatus.NOT_FOUND and (is_there or not is_offline(options)):
                raise Error(
                    f"{name!r} of {repository!r} is not in the cache, and the Hub was not reached "
                    f"for it (HF_HUB_OFFLINE=1 takes the cache as it is): "
                    f"{cause_of(error.__cause__ or error)}"
                ) from error
        except hub.errors.EntryNotFoundError:
            continue
    return paths


def cache_says_exists(repository: str, name: str, options: Mapping[str, Any]) -> bool | None:
    """Whether the repository had the file when it was last reached. None if nobody has asked."""
    hub = import_hub()
    place = {key: options.get(key) for key in ("cache_dir", "revision")}
    if (cached := hub.try_to_load_from_cache(repository, name, **place)) is not None:
        return isinstance(cached, str)
    try:
        return any(file.path == name for file in hub.get_cached_repo_tree(repository, **place))
    except hub.errors.CachedRepoTreeNotFoundError:
        return None
