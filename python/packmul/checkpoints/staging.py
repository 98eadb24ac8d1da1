"""Saves a folder of files so that a failure leaves the old ones as they were."""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from torch import Tensor

from packmul._native import Digest, Error
from packmul.checkpoints.safetensors.writing import PendingFile
from packmul.checkpoints.shards import set_name

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_ENDING_WORDS = ("safetensors", "bin", "index", "json")


class Stage:
    """An empty folder to save into. Its safetensors files have no names until all are whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending: dict[Path, PendingFile] = {}
        self._digests: dict[Path, Digest] = defaultdict(Digest)

    def write(self, tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
        shards = set_name(path.name)
        digest = None if shards is None else self._digests[path.with_name(shards)]
        self._pending[path] = PendingFile(tensors, path, metadata, digest)

    def commit(self) -> None:
        for pending in self._pending.values():
            pending.finish()
        for pending in self._pending.values():
            pending.file.put_in_place()

    def close(self) -> None:
        for pending in self._pending.values():
            pending.file.close()


_current: ContextVar[Stage | None] = ContextVar("stage", default=None)


def stage_of(path: str | os.PathLike[str]) -> Stage | None:
    """That of the save in progress, if the path lies in it."""
    stage = _current.get()
    return stage if stage and Path(os.path.abspath(path)).is_relative_to(stage.folder) else None


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[str]:
    """A folder of the same name, whose files move to `folder` if the block ends without error.

    Old weights that a loader would take for the new ones are then removed.
    """
    if stage_of(folder) is not None:  # a pipeline's component
        yield os.fspath(folder)
        return
    target = Path(folder).absolute()
    with ExitStack() as cleanup:
        with _saving_to(target):
            if not target.exists():
                target.mkdir(parents=True, exist_ok=True)
                cleanup.push(lambda failure, *_: _remove_if_empty(target) if failure else None)
            # Not hidden, so that its owner finds what a killed process has left.
            scratch = Path(tempfile.mkdtemp(prefix="packmul-unfinished-", dir=target.resolve()))
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            # Libraries name a Hub repository after the folder.
            stage = Stage(scratch / Path(os.path.abspath(folder)).name)
            stage.folder.mkdir(exist_ok=True)
        cleanup.callback(stage.close)
        cleanup.callback(_current.reset, _current.set(stage))
        yield str(stage.folder)
        stage.commit()
        with _saving_to(target):
            _move(stage.folder, target, prefix=f"{scratch.name}-")


@contextmanager
def _saving_to(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {str(target)!r}: {error}.") from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _move(source: Path, target: Path, prefix: str) -> None:
    """Whatever needs room or permission comes first, and then only renames within folders."""
    moves: dict[Path, Path] = {}
    with ExitStack() as on_error:
        for new in sorted(source.rglob("*")):
            place = target / new.relative_to(source)
            if new.is_dir():
                place.mkdir(exist_ok=True)
                continue
            moves[place] = place.with_name(prefix + place.name)
            on_error.callback(moves[place].unlink, missing_ok=True)
            _prepare(new, moves[place], place)
        _refuse_old_adapter(set(moves))
        stale = _stale_weights(set(moves))
        on_error.pop_all()

    def finish() -> None:
        # Weights come last, so that a new folder does not load before it is complete.
        for place in sorted(moves, key=lambda it: _weights_in(it) is not None):
            if moves[place].exists():
                moves[place].replace(place)
        for path in stale:
            path.unlink(missing_ok=True)

    try:
        finish()
    except KeyboardInterrupt:
        finish()
        raise


def _prepare(new: Path, temporary: Path, place: Path) -> None:
    shutil.move(new, temporary)  # a subfolder may lie on another disk
    with temporary.open("rb") as file:
        os.fsync(file.fileno())
    # A link is replaced and not followed: it may lead into the Hub's cache.
    if place.exists() and not place.is_symlink():
        if not place.is_file() or not os.access(place, os.W_OK):
            raise Error(f"cannot write {str(place)!r}: it is read-only, or no regular file.")
        shutil.copymode(place, temporary)


def _refuse_old_adapter(new: set[Path]) -> None:
    """It may be merged into the new weights, and is not ours to delete."""
    for config in (it for it in new if it.name == "config.json"):
        if (adapter := config.with_name("adapter_config.json")) not in new and adapter.exists():
            raise Error(
                f"cannot write {str(config.parent)!r}: it holds an {adapter.name}, and "
                "transformers would add that adapter to the saved model. Save to another folder."
            )


def _stale_weights(new: set[Path]) -> list[Path]:
    """The same weights, sharded otherwise. An old pickle loses to safetensors, so it may stay."""
    saved = set(filter(None, map(_weights_in, new)))
    replaced = saved | {(name, "safetensors") for name, _ in saved}
    found = (old for folder in {name.parent for name, _ in saved} for old in folder.iterdir())
    return [it for it in found if it not in new and _weights_in(it) in replaced and it.is_file()]


def _weights_in(path: Path) -> tuple[Path, str] | None:
    """For a file of weights or an index: the model's name with its variant, and the format."""
    words = _SHARD_NUMBER.sub("", path.name).removeprefix("pytorch_").split(".")
    kind = next((it for it in words[1:] if it in ("safetensors", "bin")), None)
    if kind is None or not (words[-1] == kind or (words[-1] == "json" and "index" in words)):
        return None
    return path.parent / ".".join(it for it in words if it not in _ENDING_WORDS), kind
