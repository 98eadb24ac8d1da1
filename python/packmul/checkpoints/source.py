"""Finds the files that a path, a folder or a repository on the Hugging Face Hub stands for."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from packmul._base.text import first_few
from packmul._native import Error
from packmul.checkpoints.folder import HUB_OPTIONS, Folder, HubFolder, LocalFolder, find_all
from packmul.checkpoints.json_files import read_json
from packmul.checkpoints.published import settings
from packmul.checkpoints.safetensors import layout
from packmul.checkpoints.shards import (
    INDEX_NAMES,
    INDEX_SUFFIX,
    PART,
    USUAL_NAMES,
    listed_in,
    numbered_parts,
    set_name,
    shard_names,
)

PathLike = str | os.PathLike[str]

GGUF, SAFETENSORS = ".gguf", ".safetensors"
PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt")
FILE_ENDINGS = (GGUF, SAFETENSORS, INDEX_SUFFIX, *PICKLE_ENDINGS)
_REPOSITORY = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*/)?\w[\w.-]*)(:(?P<tag>[\w.-]+))?", re.ASCII)
_MOST_LISTED = 40


class Place(NamedTuple):
    folder: Folder
    name: str | None = None
    """Of the file in it, if the user has named one."""
    tag: str | None = None
    """The Q4_K_M of `owner/repository:Q4_K_M`."""


def checked_path(operation: str, path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        shown = repr(path) if isinstance(path, str | int | None) else type(path).__name__
        raise Error(f"{operation}: expected a path, not {shown}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def find_place(
    operation: str,
    source: PathLike,
    filename: PathLike | None,
    options: Mapping[str, Any],
    *,
    needs_owner: bool = True,
) -> Place:
    """What exists here, or can only be a path, never goes to the Hub. The filename may be a folder.

    Of the options, `subfolder` and the Hub's count. Models such as `gpt2` have no owner.
    """
    path, subfolder = checked_path(operation, source), options.get("subfolder")
    name = None if filename is None else checked_path(operation, filename).as_posix()
    inside = checked_path(operation, subfolder).as_posix() if subfolder else ""
    text = source if isinstance(source, str) else ""
    match, tag = _REPOSITORY.fullmatch(text), None
    endings = FILE_ENDINGS if needs_owner else (GGUF, SAFETENSORS)
    is_file = not (name or inside) and text.lower().endswith(endings)
    folder: Folder
    if os.path.lexists(path):
        _check_no_revision(path, options.get("revision"))
        if not os.path.isdir(path):
            if name or inside:
                raise Error(f"{str(path)!r} is no folder, so it cannot hold {name or inside!r}.")
            return Place(LocalFolder(path.parent), path.name)
        folder = LocalFolder(path) / inside
    elif match and (match["owner"] or not needs_owner) and not is_file:
        download = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        folder, tag = HubFolder(match["name"], download, PurePosixPath(inside)), match["tag"]
    elif re.match(r"https?://", text):
        raise Error(f"{text!r} is a link. Give a Hub repository and a file's name.")
    else:
        raise Error(f"{str(path)!r} does not exist: there is no such file or folder.")
    if name is None or (not name.lower().endswith(FILE_ENDINGS) and folder.is_folder(name)):
        return Place(folder / (name or ""), None, tag)
    if tag is not None:
        raise Error(f"{text!r} chooses a file by its format, so it takes no name {name!r}.")
    file = PurePosixPath(name)
    return Place(folder / str(file.parent), file.name)


def locate(source: PathLike, filename: PathLike | None = None, **options: Any) -> Path:
    """The file, or the first part, of the model that `load` opens."""
    if unknown := options.keys() - {*HUB_OPTIONS, "subfolder"}:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    folder, name, tag = find_place("load", source, filename, options)
    if name is None:
        name = only_model(folder, (GGUF, SAFETENSORS), tag)
        if not name.lower().endswith(GGUF) and (named := _named_by_config(folder)):
            name = named
        else:
            _refuse_rivals(folder, name)
    return fetch_model(folder, name)[0]


def only_model(folder: Folder, endings: Sequence[str], tag: str | None = None) -> str:
    """The file or index of the one model with the first ending that the folder has."""
    names, owner = folder.listing()
    kinds = {it: found for it in ([GGUF] if tag else endings) if (found := _models(names, it))}
    if not kinds:
        wanted = " and no ".join(f"{it} file" for it in ([GGUF] if tag else endings))
        raise Error(f"{owner} holds no {wanted}.")
    ending, found = next(iter(kinds.items()))
    if ending == GGUF:
        # A vision projector is a part of the model beside it.
        found = [name for name in found if "mmproj" not in Path(name).name.lower()] or found
    if tag is not None:
        whole_word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
        if not (tagged := [name for name in found if whole_word.search(name)]):
            raise Error(f"{owner} holds no {tag} model. It has: {_listed(found)}.")
        found = tagged
    if ending == SAFETENSORS:
        usual = [name for name in found if PART.sub(r"\1\4", name) in USUAL_NAMES]
        indices = [name for name in names if name.endswith(SAFETENSORS + INDEX_SUFFIX)]
        indices = [name for name in indices if name in INDEX_NAMES] or indices
        found = usual if len(usual) == 1 else indices or usual or found
        if not indices and set_name(found[0]) and len(numbered_parts(found[0])) == 1:
            _refuse_unlisted_shards(folder, found[0], names)
    if len(found) > 1:
        raise Error(f"{folder} holds {len(found)} models. Name one of them: {_listed(found)}.")
    return found[0]


def transformers_weights(folder: Folder) -> str | None:
    """The safetensors file or index that transformers or diffusers would read."""
    usual = (name + end for name in USUAL_NAMES for end in ("", INDEX_SUFFIX))
    return _named_by_config(folder) or next(filter(folder.find, usual), None)


def _named_by_config(folder: Folder) -> str | None:
    if (config := folder.find(settings.CONFIG)) is None:
        return None
    named = read_json(config).get("transformers_weights")
    if named is not None and not (isinstance(named, str) and Path(named).name == named):
        raise Error(f"{config}: transformers_weights must name a file beside it")
    return named


def fetch_model(folder: Folder, name: str) -> list[Path]:
    """All the parts that a file or an index belongs with, and the settings beside them."""
    file = PurePosixPath(name)
    folder, path = folder / str(file.parent), folder.fetch(name)
    if name.endswith(INDEX_SUFFIX):
        names = listed_in(path)
        find_all(folder, settings.FILES)
    elif is_safetensors(path):
        find_all(folder, (*settings.FILES, *(() if file.name in USUAL_NAMES else INDEX_NAMES)))
        names = shard_names(path)
    else:
        names = numbered_parts(file.name)
    return [path if it == file.name else folder.fetch(it) for it in names]


def starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_safetensors(path: Path) -> bool:
    """By its content, or by its name, so that the right reader says what is wrong with it."""
    suffix, start = path.suffix.lower(), b""
    if suffix != GGUF and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            start = file.read(9)
    return not start.startswith(b"GGUF") and (suffix == SAFETENSORS or start[8:] == b"{")


def _check_no_revision(path: Path, revision: str | None) -> None:
    """A folder may shadow a repository of its name. One in the Hub's cache is named by a commit."""
    if revision not in (None, "main", *Path(os.path.abspath(path)).parts):
        raise Error(f"{os.fspath(path)!r} is on this machine, so it has no revision {revision!r}")


def _refuse_rivals(folder: Folder, chosen: str) -> None:
    """A save may have left older weights beside its own, and nothing tells which are meant."""
    if not isinstance(folder, LocalFolder):
        return
    rivals = [it for it in (*USUAL_NAMES, *INDEX_NAMES) if it != chosen and folder.find(it)]
    if chosen in INDEX_NAMES:
        rivals = [it for it in rivals if it + INDEX_SUFFIX == chosen]
        rivals = [it for it in rivals if it not in listed_in(folder.path / chosen)]
    elif not (rivals and chosen.lower().endswith(GGUF) and _is_packed_save(folder.path)):
        rivals = []
    if rivals:
        raise Error(f"{folder} holds 2 models. Name one of them: {chosen!r}, {rivals[0]!r}.")


def _refuse_unlisted_shards(folder: Folder, first: str, names: Iterable[str]) -> None:
    """Where they count from 0, their names do not tell how many there are."""
    if sum(set_name(name) == set_name(first) for name in names) > 1 or "-00000-of-" in first:
        raise Error(f"{folder} has no index to say which of its safetensors files are the model.")


def _is_packed_save(folder: Path) -> bool:
    scheme = settings.in_config(settings.read_config(folder))
    return scheme is not None and scheme.get("quant_method") == layout.METHOD


def _models(names: Iterable[str], ending: str) -> list[str]:
    """The first file of each model."""
    models: dict[str, str] = {}
    for name in names:
        if name.lower().endswith(ending):
            models.setdefault(PART.sub(r"\1-of-\3\4", name), name)
    return list(models.values())


def _listed(names: Sequence[str]) -> str:
    return first_few([*map(repr, names)], _MOST_LISTED)
