"""Finds the file that a path, a folder or a repository on the Hugging Face Hub stands for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packmul._native import Error

PathLike = str | os.PathLike[str]

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.ASCII | re.DOTALL)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_MOST_LISTED = 40


def checked_path(operation: str, path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise Error(f"{operation}: expected a path, not {path!r}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def locate(source: PathLike, filename: PathLike | None = None, **hub_options: Any) -> Path:
    """A file on this machine. What exists here, or can only be a path, never goes to the Hub."""
    if unknown := hub_options.keys() - _HUB_OPTIONS:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    path = checked_path("load", source)
    name = None if filename is None else checked_path("load", filename).as_posix()
    if os.path.isdir(path):
        return path / (name or _only_model(f"the folder {str(path)!r}", _files_in(path)))
    if os.path.lexists(path):
        if name is not None:
            raise Error(f"load: {str(path)!r} is no folder, so it cannot hold {name!r}.")
        return path
    if isinstance(source, str):
        if re.match(r"https?://", source):
            raise Error(f"load: {source!r} is a link. Give a Hub repository and a file's name.")
        is_file = name is None and source.lower().endswith((".gguf", ".safetensors"))
        if _REPOSITORY.fullmatch(source) and not is_file:
            return _download(source, name, hub_options)
    raise Error(f"cannot read {str(path)!r}: there is no such file or folder.")


def _parts_of(name: str) -> list[str]:
    """The names of all the parts that `name` is one of."""
    match = _PART.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{it:05}-of-{match[3]}.gguf" for it in range(1, int(match[3]) + 1)]


def _files_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise Error(f"cannot read {str(folder)!r}: {error.strerror}.") from error


def _only_model(place: str, names: Iterable[str]) -> str:
    models: dict[str, str] = {}
    for name in sorted(names):
        # macOS keeps a file's attributes in a hidden one with the same ending.
        if name.lower().endswith(".gguf") and not os.path.basename(name).startswith("."):
            models.setdefault(_PART.sub(r"\1-of-\3", name), name)
    found = list(models.values())
    if not found:
        raise Error(f"{place} holds no .gguf file.")
    if len(found) > 1:
        listed = ", ".join(map(repr, found[:_MOST_LISTED])) + ", ..." * (len(found) > _MOST_LISTED)
        raise Error(f"{place} holds {len(found)} GGUF models. Name one of them: {listed}.")
    return found[0]


def _download(repository: str, filename: str | None, options: dict[str, Any]) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise Error(
            f"there is no file or folder {repository!r}, and loading from the Hub needs "
            "huggingface_hub (pip install huggingface_hub)."
        ) from error

    place = f"the Hub repository {repository!r}"
    if filename is None and options.get("local_files_only"):
        raise Error(f"load: with local_files_only, name the file in {place}.")
    wanted = "the list of files"
    try:
        if filename is None:
            asked = {key: options.get(key) for key in ("revision", "token")}
            filename = _only_model(place, huggingface_hub.list_repo_files(repository, **asked))
        paths = []
        for name in _parts_of(filename):
            wanted = repr(name)
            paths.append(Path(str(huggingface_hub.hf_hub_download(repository, name, **options))))
    except Error:
        raise
    except Exception as error:  # each layer below raises its own types
        cause = " ".join(str(error).split()) or type(error).__name__
        raise Error(
            f"there is no folder {repository!r}, and {place} did not give {wanted}: {cause}"
        ) from error
    return paths[0]
