"""Finds the file that a path, a folder or a repository on the Hugging Face Hub stands for."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from packmul._base.text import cause_of
from packmul._native import Error
from packmul.checkpoints.published import settings
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.shards import (
    INDEX_NAMES,
    INDEX_SUFFIX,
    PART,
    USUAL_NAMES,
    listed_in,
    numbered_parts,
    shard_names,
)
from packmul.checkpoints.side_files import fetch_if_there, import_hub

PathLike = str | os.PathLike[str]

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_MOST_LISTED = 40


def checked_path(operation: str, path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        shown = repr(path) if isinstance(path, str | int | None) else type(path).__name__
        raise Error(f"{operation}: expected a path, not {shown}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def locate(
    source: PathLike,
    filename: PathLike | None = None,
    subfolder: PathLike | None = None,
    **hub_options: Any,
) -> Path:
    """A file on this machine. What exists here, or can only be a path, never goes to the Hub."""
    if unknown := hub_options.keys() - HUB_OPTIONS:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    path = checked_path("load", source)
    name = None if filename is None else checked_path("load", filename).as_posix()
    inside = checked_path("load", subfolder).as_posix() if subfolder else ""
    if os.path.lexists(path):
        check_no_revision(path, hub_options)
    if os.path.isdir(path):
        path /= inside
        file = path / (name or _model_in(path))
        return file.with_name(listed_in(file)[0]) if file.name in INDEX_NAMES else file
    if os.path.lexists(path):
        if name or inside:
            raise Error(f"load: {str(path)!r} is no folder, so it cannot hold {name or inside!r}.")
        return path
    if isinstance(source, str):
        if re.match(r"https?://", source):
            raise Error(f"load: {source!r} is a link. Give a Hub repository and a file's name.")
        is_file = not (name or inside) and source.lower().endswith((".gguf", ".safetensors"))
        if REPOSITORY.fullmatch(source) and not is_file:
            return _download(source, PurePosixPath(inside), name, hub_options)
    raise Error(f"cannot read {str(path)!r}: there is no such file or folder.")


def starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_safetensors(path: Path) -> bool:
    """By its content, or by its name, so that the right reader says what is wrong with it."""
    suffix, start = path.suffix.lower(), b""
    if suffix != ".gguf" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            start = file.read(9)
    return not start.startswith(b"GGUF") and (suffix == ".safetensors" or start[8:] == b"{")


def check_no_revision(path: PathLike, options: Mapping[str, Any]) -> None:
    """A folder may shadow a repository of its name. One in the Hub's cache is named by a commit."""
    revision = options.get("revision")
    if revision not in (None, "main", *Path(os.path.abspath(path)).parts):
        raise Error(f"{os.fspath(path)!r} is on this machine, so it has no revision {revision!r}")


def _files_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise Error(f"cannot read {str(folder)!r}: {error.strerror}.") from error


def _model_in(folder: Path) -> str:
    """A save may have left older weights beside its own, and nothing tells which are meant."""
    place, names = f"the folder {str(folder)!r}", _files_in(folder)
    chosen = _only_model(place, names)
    rivals = [it for it in (*USUAL_NAMES, *INDEX_NAMES) if it in names and it != chosen]
    if chosen in INDEX_NAMES:
        rivals = [it for it in rivals if it + INDEX_SUFFIX == chosen]
        rivals = [it for it in rivals if it not in listed_in(folder / chosen)]
    elif not (rivals and chosen.lower().endswith(".gguf") and _is_packed_save(folder)):
        rivals = []
    if rivals:
        raise Error(f"{place} holds 2 models. Name one of them: {chosen!r}, {rivals[0]!r}.")
    return chosen


def _is_packed_save(folder: Path) -> bool:
    scheme = settings.in_config(settings.read_config(folder))
    return scheme is not None and scheme.get("quant_method") == layout.METHOD


def _only_model(place: str, names: Iterable[str]) -> str:
    # macOS keeps a file's attributes in a hidden one with the same ending.
    visible = sorted(name for name in names if not os.path.basename(name).startswith("."))
    kind, found = "GGUF", _models(visible, ".gguf")
    if not found:
        kind, found = "safetensors", _models(visible, ".safetensors")
        usual = [name for name in found if PART.sub(r"\1\4", name) in USUAL_NAMES]
        indices = [name for name in visible if name in INDEX_NAMES]
        found = usual if len(usual) == 1 else indices or usual or found
    if not found:
        raise Error(f"{place} holds no .gguf file and no .safetensors file.")
    if len(found) > 1:
        listed = ", ".join(map(repr, found[:_MOST_LISTED])) + ", ..." * (len(found) > _MOST_LISTED)
        raise Error(f"{place} holds {len(found)} {kind} models. Name one of them: {listed}.")
    return found[0]


def _models(names: Iterable[str], ending: str) -> list[str]:
    """The first file of each model."""
    models: dict[str, str] = {}
    for name in names:
        if name.lower().endswith(ending):
            models.setdefault(PART.sub(r"\1-of-\3\4", name), name)
    return list(models.values())


def _download(
    repository: str, inside: PurePosixPath, filename: str | None, options: dict[str, Any]
) -> Path:
    try:
        huggingface_hub = import_hub()
    except Error as error:
        raise Error(f"there is no file or folder {repository!r}, and {error}") from error

    place = f"the Hub repository {repository!r}"
    if filename is None and options.get("local_files_only"):
        raise Error(f"load: with local_files_only, name the file in {place}.")
    wanted = "the list of files"
    try:
        if filename is None:
            asked = {key: options.get(key) for key in ("revision", "token")}
            files = map(PurePosixPath, huggingface_hub.list_repo_files(repository, **asked))
            filename = _only_model(
                f"the folder {str(inside)!r} of {place}" if inside.parts else place,
                (str(it.relative_to(inside)) for it in files if inside in it.parents),
            )
        folder = (inside / filename).parent

        def fetch(name: str) -> Path:
            nonlocal wanted
            wanted = repr(str(folder / name))
            return Path(
                str(huggingface_hub.hf_hub_download(repository, str(folder / name), **options))
            )

        path = fetch(PurePosixPath(filename).name)
        if path.name in INDEX_NAMES:
            path = fetch(listed_in(path)[0])
        names = numbered_parts(path.name)
        if is_safetensors(path):
            wanted = "its settings"
            beside = (*settings.FILES, *(() if path.name in USUAL_NAMES else INDEX_NAMES))
            fetch_if_there(repository, (str(folder / name) for name in beside), options)
            names = shard_names(path)
        for name in names:
            if name != path.name:
                fetch(name)
    except Error:
        raise
    except Exception as error:  # each layer below raises its own types
        raise Error(
            f"there is no folder {repository!r}, and {place} did not give {wanted}: "
            f"{cause_of(error)}"
        ) from error
    return path.with_name(names[0])
