"""Runs another library's save of a packed model in a staged folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from typing import Any

from torch import nn

from packmul.checkpoints.staging import staged
from packmul.integrations.weights import has_packed_weights, is_marked, replaced

Prepare = Callable[[Any, Mapping[str, Any]], AbstractContextManager[None]]


def _holds_packed_model(owner: Any) -> bool:
    """Of a module, or of a pipeline of them."""
    parts = [owner] if isinstance(owner, nn.Module) else vars(owner).values()
    models = (it for it in parts if isinstance(it, nn.Module))
    return any(has_packed_weights(it) or is_marked(it) for it in models)


def save_staged(
    folder_argument: str,
    prepare: Prepare | None,
    original: Callable[..., Any],
    self: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A library asks a quantizer only if it loaded the model with one. Here the weights decide."""
    call = signature(original).bind(self, *args, **kwargs)
    if not _holds_packed_model(call.arguments.get("model", self)):
        return original(self, *args, **kwargs)
    with prepare(self, dict(call.arguments)) if prepare else nullcontext():
        folder = call.arguments[folder_argument]
        # The ranks of a distributed checkpoint write together, so each cannot have its own stage.
        if folder is None or call.arguments.get("distributed_checkpoint"):
            return original(self, *args, **kwargs)
        with staged(folder) as stage:
            call.arguments[folder_argument] = stage
            return original(*call.args, **call.kwargs)


@contextmanager
def postponed(owner: object, method: str, call: Callable[..., object]) -> Iterator[None]:
    """Calls of the method within the block go to `call` after it, when the files are in place."""
    calls = []
    with replaced(owner, **{method: lambda *args, **kwargs: calls.append((args, kwargs))}):
        yield
    for args, kwargs in calls:
        call(*args, **kwargs)
