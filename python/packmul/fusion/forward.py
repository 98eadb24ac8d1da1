"""The `forward` of a fused decoder and of its layers. What they cannot do goes to the original."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from packmul._base.internals import (
    is_compiled_in_place,
)
from packmul._base.tensors import is_plain
from packmul.fusion import OUTPUT_FLAGS
from packmul.fusion.calls import (
    Forward,
    by_name,
    is_fusable,
    is_hooked,
    is_observed,
    is_unchanged,
    parameter_names,
)
from packmul.fusion.families import path_to_decoder
from packmul.fusion.programs import Batch, Programs, halves, programs_of
from packmul.fusion.source import Source
from packmul.models.fusing import MARK

#: The second is transformers' older name.
_CACHE_NAMES = "cache", "past_key_values"
_USUAL = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache"}
_USUAL |= {*_CACHE_NAMES, "return_dict", "num_items_in_batch", "cache_position"}
#: The decoder's own `forward` serves these, around layers that are each fused.
_AROUND_LAYERS = {"output_hidden_states", "token_type_ids"}
_OF_SOURCES = {"encoder_hidden_states", "encoder_attention_mask"}
#: What a multimodal model reads with a prompt, and no longer in the steps after it.
OF_IMAGES = {"pixel_values", "mm_encoder_outputs", "token_type_ids"}

#: A decoder, and how many of its last tokens its caller keeps.
_kept_tokens: ContextVar[tuple[object, int]] = ContextVar("packmul.kept", default=(None, 0))


@dataclass
class _Call:
    programs: Programs
    cache: Any
    mask: NDArray[np.bool_] | None
    source: Source | None

    def batch(self, tokens: int, outputs: int) -> Batch:
        return Batch(tokens, outputs, self.cache, self.mask, self.source)


class _OnlyPadding(dict[str, Tensor]):
    """Passes for finished masks, so that a multimodal model hands it to its decoder as it is."""

    def __init__(self, mask: Tensor | None) -> None:
        self.mask = mask


_call_around_layers: ContextVar[_Call | None] = ContextVar("packmul.call", default=None)


def cache_name(forward: Forward) -> str:
    return next((it for it in _CACHE_NAMES if it in parameter_names(forward)), _CACHE_NAMES[1])


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((it for it in map(arguments.get, _CACHE_NAMES) if it is not None), None)


def requests(config: Any, arguments: dict[str, Any]) -> set[str]:
    """What a call asks for beyond the usual."""
    flags = {it: getattr(config, it, None) for it in OUTPUT_FLAGS}
    given = flags | {name: it for name, it in arguments.items() if it is not None}
    return {
        name for name, it in given.items() if name not in flags or it not in (None, False)
    } - _USUAL


def decoder_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(padding := kwargs.get("attention_mask"), _OnlyPadding):
        kwargs["attention_mask"] = padding.mask
    arguments = by_name(original, args, kwargs)
    decoder, kept = _kept_tokens.get()
    if decoder is self:
        _kept_tokens.set((None, 0))  # a hook may call the decoder again
    kept = kept if decoder is self else 0
    is_valid = len(arguments) == len(args) + len(kwargs)
    programs = programs_of(self) if is_valid and not is_observed() else None
    call = None
    if programs is not None and programs.of_layers:
        unusual = requests(self.config, arguments)
        unusual -= _OF_SOURCES if programs.family.crosses else set()
        call = _call_of(self, programs, arguments, kept) if unusual <= _AROUND_LAYERS else None
    if call is None:
        return _around_layers(None, partial(original, self, *args, **kwargs))

    # Only a layer's own input shows whether a gradient passes it.
    if call.programs.whole is not None and not unusual and not torch.is_grad_enabled():
        if (x := arguments.get("inputs_embeds")) is None:
            x = self.get_input_embeddings()(arguments["input_ids"])
        if is_fusable(x):
            return _run_whole(self, call, x, kept, arguments, cache_name(original))
        arguments |= {"input_ids": None, "inputs_embeds": x}
    arguments = {name: it for name, it in arguments.items() if name not in _CACHE_NAMES}
    arguments[cache_name(original)] = call.cache
    return _around_layers(call, partial(original, self, **arguments))


def _around_layers(call: _Call | None, forward: Forward) -> Any:
    token = _call_around_layers.set(call)
    try:
        return forward()
    finally:
        _call_around_layers.reset(token)


def head_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells the decoder which tokens get logits, unless something else sees its result."""
    path, kept = path_to_decoder(self), kwargs.get("logits_to_keep")
    decoder = path[-1]
    if decoder is None or not vars(decoder).get(MARK) or type(kept) is not int or kept < 1:
        return original(self, *args, **kwargs)
    if any(map(is_hooked, path)):
        return original(self, *args, **kwargs)
    token = _kept_tokens.set((decoder, kept))
    try:
        return original(self, *args, **kwargs)
    finally:
        _kept_tokens.reset(token)


def multimodal_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Leaves the masks to the decoder, unless the tokens of an image must see each other."""
    arguments, decoder = by_name(original, args, kwargs), self.language_model
    is_valid = len(arguments) == len(args) + len(kwargs)
    programs = programs_of(decoder) if is_valid and not is_observed() else None
    if programs is None or not programs.of_layers or not _is_causal(decoder.config, arguments):
        return original(self, *args, **kwargs)
    # Other code would take the stand-in for masks.
    is_compiled = is_compiled_in_place(decoder)
    if is_compiled or is_hooked(decoder) or not is_unchanged(type(decoder).forward):
        return original(self, *args, **kwargs)
    padding = _OnlyPadding(arguments.get("attention_mask"))
    return original(self, **arguments | {"attention_mask": padding})


def _is_causal(config: Any, arguments: dict[str, Any]) -> bool:
    """Whether a multimodal model's masks are those that its decoder would make."""
    if requests(config, arguments) - _AROUND_LAYERS - OF_IMAGES - {"labels"}:
        return False
    if (mask := arguments.get("attention_mask")) is not None and getattr(mask, "ndim", 0) != 2:
        return False
    if (types := arguments.get("token_type_ids")) is None:
        return True
    # They count from the start of the text. An image that is in the cache needs no mask any more.
    past = 0 if (cache := cache_in(arguments)) is None else int(cache.get_seq_length())
    return not (types[:, past:] == 1).any()


def layer_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = _call_around_layers.get()
    stretch = None if call is None else call.programs.of_layers.get(self)
    # A hook of an earlier layer may have changed this one.
    if call is None or stretch is None or not args or not stretch.watch.holds():
        return original(self, *args, **kwargs)
    x, tables, family = args[0], kwargs.get("position_embeddings") or (), call.programs.family
    inputs = x, *tables, *([call.source.states] if call.source else [])
    if not is_fusable(x) or is_observed() or any(map(stretch.needs_gradients, inputs)):
        return original(self, *args, **kwargs)
    if not family.takes(x, *stretch.caches):
        return original(self, *args, **kwargs)
    return family.result(stretch.run(x, halves(tables), [call.batch(x.shape[1], x.shape[1])]), args)


def _call_of(model: Any, programs: Programs, arguments: dict[str, Any], kept: int) -> _Call | None:
    """None if the arguments are wrong, or mean more than causal attention with padding."""
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    given = embeddings if ids is None else ids
    if not isinstance(given, Tensor) or (ids is not None and embeddings is not None):
        return None
    if given.ndim != (3 if ids is None else 2) or 0 in given.shape or not is_plain(given):
        return None
    batch, tokens = given.shape[:2]
    cache, family, source = cache_in(arguments), programs.family, None
    if family.crosses:
        padding = arguments.get("encoder_attention_mask")
        source = Source.of(arguments.get("encoder_hidden_states"), padding, batch)
        if source is None or not (padding is None or family.masks_source):
            return None
    uses_cache = model.config.use_cache if (it := arguments.get("use_cache")) is None else it
    if cache is not None and not uses_cache:  # families differ in what that means
        return None
    if cache is None and uses_cache:
        if model.training and model.gradient_checkpointing:
            return None
        cache = (
            EncoderDecoderCache(DynamicCache(), DynamicCache())
            if source
            else DynamicCache(config=model.config)
        )
    if cache is not None and not programs.can_page(cache, source):
        return None

    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if positions is not None:
        if not family.takes_positions or positions.shape not in ((1, tokens), (batch, tokens)):
            return None
        # transformers takes positions that start again for several texts in one row.
        if mask is None and cache is None and (positions.diff() != 1).any():
            return None
    if mask is None:
        return _Call(programs, cache, None, source)
    length = tokens + (0 if cache is None else cache.get_seq_length())
    if not isinstance(mask, Tensor) or mask.shape != (batch, length) or not is_plain(mask):
        return None
    seen = mask.bool().contiguous().numpy()
    # A query that sees no key gives zeros in the core and in sdpa, but a mean in eager attention
    # and wherever a bias goes with the mask.
    is_eager = model.config._attn_implementation == "eager" or family.has_bias
    gives_padding = is_eager and not seen[:, -min(tokens, kept or tokens) :].all()
    if gives_padding and (any(programs.windows) or not seen[:, 0].all()):
        return None
    return _Call(programs, cache, seen, source)


def _run_whole(
    model: Any, call: _Call, x: Tensor, kept: int, arguments: dict[str, Any], cache_field: str
) -> Any:
    programs, cache = call.programs, call.cache
    if (positions := arguments.get("position_ids")) is None:
        past = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(past, past + x.shape[1])[None]
    tokens = x.shape[1]
    assert programs.whole is not None
    tables = programs.tables(programs.whole, model, x, positions)
    y = programs.whole.run(x, tables, [call.batch(tokens, min(tokens, kept or tokens))])
    output = programs.verdicts.output_type(last_hidden_state=y, **{cache_field: cache})
    as_dict = arguments.get("return_dict", model.config.return_dict)
    return output.to_tuple() if as_dict is False else output
