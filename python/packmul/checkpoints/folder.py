"""A model's folder, on this machine or on the Hugging Face Hub. An outage is no absent file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from packmul._base.imports import import_optional
from packmul._base.text import cause_of
from packmul._native import Error

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


class Listing(NamedTuple):
    names: list[str]
    owner: str
    """For messages. The cache may know only a part of a repository."""


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return f"the folder {str(self.path)!r}"

    def __truediv__(self, name: str) -> LocalFolder:
        if not (self.path / name).is_dir():
            raise Error(f"{LocalFolder(self.path / name)} does not exist")
        return LocalFolder(self.path / name)

    def names(self) -> list[str]:
        try:
            return _visible(os.listdir(self.path))
        except OSError as error:
            raise Error(f"cannot read {str(self.path)!r}: {error.strerror}.") from error

    def listing(self) -> Listing:
        return Listing(self.names(), str(self))

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path / name)

    def fetch(self, name: str) -> Path:
        """Whoever reads the file says if it is missing."""
        return self.path / name

    def fetch_matching(self, patterns: Iterable[str]) -> Path:
        return self.path

    def find(self, name: str, *, is_usual: bool = False) -> Path | None:
        return self.path / name if os.path.isfile(self.path / name) else None


@dataclass(frozen=True)
class HubFolder:
    repository: str
    options: Mapping[str, Any]
    inside: PurePosixPath

    def __str__(self) -> str:
        folder = f"the folder {str(self.inside)!r} of " if self.inside.parts else ""
        return f"{folder}the Hub repository {self.repository!r}"

    def __truediv__(self, name: str) -> HubFolder:
        return replace(self, inside=self.inside / name)

    def names(self) -> list[str]:
        """Of its files, and of those in its subfolders."""
        return self.listing().names

    def listing(self) -> Listing:
        names, is_whole = self._listing()
        files = [it for it in map(PurePosixPath, names) if self.inside in it.parents]
        owner = str(self) if is_whole else f"the Hub was not reached, and the cached part of {self}"
        return Listing(_visible(str(it.relative_to(self.inside)) for it in files), owner)

    def is_folder(self, name: str) -> bool:
        try:
            return name not in self.names()
        except Error:  # asking for a file in it will then say why
            return True

    def fetch(self, name: str) -> Path:
        try:
            return self._download(name)
        except Exception as error:  # each layer of the client raises its own types
            raise self._failure(repr(name), error) from error

    def fetch_matching(self, patterns: Iterable[str]) -> Path:
        """Returns their folder. In an outage, patterns give whatever the cache happens to hold."""
        wanted = [str(self.inside / it) for it in patterns]
        try:
            root = self._hub.snapshot_download(
                self.repository, allow_patterns=wanted, **self.options
            )
        except Exception as error:
            raise self._failure("its files", error) from error
        return Path(root, self.inside)

    def find(self, name: str, *, is_usual: bool = False) -> Path | None:
        """Offline by choice, a file that the cache knows nothing of is absent unless `is_usual`."""
        is_there, errors = self._cache_says_exists(name), import_module("huggingface_hub.errors")
        # Without a network, the client would retry each absent file for half a minute.
        if is_there is False and not self.options.get("force_download"):
            return None
        try:
            return self._download(name)
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the header by which the client knows it.
            answer = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if answer == HTTPStatus.NOT_FOUND or (self._is_offline and not (is_there or is_usual)):
                return None
            raise Error(
                f"{name!r} of {self} is not in the cache, and the Hub was not reached for it "
                f"(HF_HUB_OFFLINE=1 takes the cache as it is): {cause_of(error.__cause__ or error)}"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise self._failure(repr(name), error) from error

    @property
    def _hub(self) -> Any:
        try:
            return import_optional("huggingface_hub", "loading from the Hub")
        except Error as error:
            raise Error(f"there is no file or folder {self.repository!r}, and {error}") from error

    @property
    def _is_offline(self) -> bool:
        return bool(self.options.get("local_files_only") or self._hub.is_offline_mode())

    def _picked(self, *keys: str) -> dict[str, Any]:
        return {key: self.options.get(key) for key in keys}

    def _download(self, name: str) -> Path:
        return Path(
            self._hub.hf_hub_download(self.repository, str(self.inside / name), **self.options)
        )

    def _listing(self) -> tuple[list[str], bool]:
        """The repository's files, and whether those are all."""
        hub, failure = self._hub, None
        if not self._is_offline:
            try:
                return hub.list_repo_files(
                    self.repository, **self._picked("revision", "token")
                ), True
            except Exception as error:
                failure = error
        if (tree := self._cached_tree()) is not None:
            return tree, True
        try:
            cache = self._picked("cache_dir", "revision")
            root = Path(hub.snapshot_download(self.repository, local_files_only=True, **cache))
        except Exception as error:
            raise self._failure("the list of files", failure or error) from error
        names = [it.relative_to(root).as_posix() for it in root.rglob("*") if it.is_file()]
        # No file that the cache lacks could take a GGUF's place, as it could any other's.
        if failure and not (names := [it for it in names if it.lower().endswith(".gguf")]):
            raise self._failure("the list of files", failure) from failure
        return names, False

    def _cached_tree(self) -> list[str] | None:
        hub, cache = self._hub, self._picked("cache_dir", "revision")
        try:
            return [file.path for file in hub.get_cached_repo_tree(self.repository, **cache)]
        except import_module("huggingface_hub.errors").CachedRepoTreeNotFoundError:
            return None

    def _cache_says_exists(self, name: str) -> bool | None:
        """Whether it had the file when it was last reached. None if nobody has asked."""
        name, cache = str(self.inside / name), self._picked("cache_dir", "revision")
        if (cached := self._hub.try_to_load_from_cache(self.repository, name, **cache)) is not None:
            return isinstance(cached, str)
        return None if (tree := self._cached_tree()) is None else name in tree

    def _failure(self, wanted: str, error: Exception) -> Error:
        if isinstance(error, FileNotFoundError) and self._is_offline:  # as the client's is
            return Error(
                f"there is no folder {self.repository!r}, and the cache lacks {wanted} of {self}. "
                "HF_HUB_OFFLINE or local_files_only keeps the Hub from being asked."
            )
        return Error(
            f"there is no folder {self.repository!r}, and {self} did not give {wanted}: "
            f"{cause_of(error)}"
        )


Folder = LocalFolder | HubFolder


def find_all(folder: Folder, names: Iterable[str]) -> list[Path]:
    """Those of the files that it has."""
    return [path for name in names if (path := folder.find(name)) is not None]


def _visible(names: Iterable[str]) -> list[str]:
    # macOS keeps a file's attributes in a hidden one with the same ending.
    return sorted(name for name in names if not os.path.basename(name).startswith("."))
