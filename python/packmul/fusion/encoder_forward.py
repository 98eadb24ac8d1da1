"""The `forward` of a fused encoder and of its layers.

The model's own `forward` always runs, with its embeddings and its head. If nothing looks between
the layers, the first then runs the program of all, and the others hand on its result.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from packmul._base.precision import current_precision
from packmul._base.tensors import is_plain
from packmul._native import Precision
from packmul.fusion.calls import Forward, by_name, is_fusable, is_observed
from packmul.fusion.encoder_families import ENCODERS
from packmul.fusion.encoder_programs import EncoderPrograms
from packmul.fusion.forward import cache_in, requests
from packmul.fusion.marks import fusion_of
from packmul.fusion.padding import Padding
from packmul.fusion.programs import Batch, Stretch
from packmul.models.fusing import MARK

#: Arguments that only the embeddings take, and one that needs each layer's result.
_AROUND_LAYERS = {"token_type_ids", "pixel_values", "input_features", "hidden_states"}
_AROUND_LAYERS |= {"bool_masked_pos", "interpolate_pos_encoding", "output_hidden_states"}


@dataclass
class _Plan:
    programs: EncoderPrograms
    padding: Padding | None
    whole: Stretch | None

    def run(self, stretch: Stretch, x: Tensor, index: int | None) -> Tensor | None:
        if not is_fusable(x) or 0 in x.shape or not self.programs.family.takes(x, index=index):
            return None
        if stretch.needs_gradients(x):
            return None
        if self.padding is None:
            return stretch.run(x, (), [Batch(x.shape[1], x.shape[1])])
        return self.padding.run(stretch, x) if self.padding.mask.shape == x.shape[:2] else None


@dataclass
class _Call:
    model: Any
    arguments: dict[str, Any]
    #: It is made at the first layer, since a hook of the embeddings may change the others.
    plan: _Plan | None = None
    has_begun: bool = False
    has_run_whole: bool = False

    def run(self, layer: Any, x: Tensor) -> Tensor | None:
        is_first, self.has_begun = not self.has_begun, True
        if is_first and not is_observed():
            self.plan = _plan_for(self.model, self.arguments, x)
        if (plan := self.plan) is None or (found := plan.programs.of_layers.get(layer)) is None:
            return None
        if self.has_run_whole:
            return x
        index, stretch = found
        if is_first and index == 0 and plan.whole is not None:
            y = plan.run(plan.whole, x, None)
            self.has_run_whole = y is not None
            if self.has_run_whole:
                return y
        return plan.run(stretch, x, index) if stretch.watch.holds() and not is_observed() else None


_call: ContextVar[_Call | None] = ContextVar("packmul.encoder_call", default=None)


def encoder_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = None
    if vars(self).get(MARK) and type(self).__name__ in ENCODERS and not is_observed():
        if _needs_no_mask(kwargs):
            kwargs["attention_mask"] = None  # transformers is slow to find that out
        call = _Call(self, by_name(original, args, kwargs))
    token = _call.set(call)
    try:
        return original(self, *args, **kwargs)
    finally:
        _call.reset(token)


def encoder_layer_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = _call.get()
    if call is not None and args and (y := call.run(self, args[0])) is not None:
        assert call.plan is not None
        return call.plan.programs.family.result(y, args)
    return original(self, *args, **kwargs)


def _needs_no_mask(arguments: dict[str, Any]) -> bool:
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    # Only without a mask do positions that start again part the texts of a row.
    if arguments.get("position_ids") is not None:
        return False
    if not (isinstance(mask, Tensor) and isinstance(ids, Tensor) and is_plain(mask)):
        return False
    return mask.shape == ids.shape and not mask.is_floating_point() and bool(mask.numpy().all())


def _plan_for(model: Any, arguments: dict[str, Any], x: Tensor) -> _Plan | None:
    """None if the arguments mean more than attention among all tokens but the padding."""
    unusual = requests(model.config, arguments)
    if not unusual <= _AROUND_LAYERS or cache_in(arguments) is not None:
        return None
    programs = fusion_of(model, EncoderPrograms)
    if programs is None or not programs.of_layers or getattr(model.config, "is_causal", False):
        return None
    whole = None if "output_hidden_states" in unusual else programs.whole
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if "input_features" in unusual:  # Whisper ignores its mask
        mask = None
    is_readable = isinstance(mask, Tensor) and is_plain(mask) and mask.shape == x.shape[:2]
    if mask is not None and not is_readable:
        return None
    # transformers takes positions that start again for several texts in one row.
    if positions is not None and (positions.diff() != 1).any():
        return None
    if mask is None or (seen := mask.bool().contiguous().numpy()).all():
        return _Plan(programs, None, whole)
    if not seen.any(1).all():
        return None
    ids, pad = arguments.get("input_ids"), getattr(model.config, "pad_token_id", None)
    is_pad = None
    skips = current_precision() == Precision.fast and programs.family.may_skip_padding(model.config)
    if isinstance(ids, Tensor) and is_plain(ids) and ids.shape == mask.shape and pad is not None:
        is_pad = ids.numpy() == pad if skips else None
    return _Plan(programs, Padding(seen, is_pad), whole)
