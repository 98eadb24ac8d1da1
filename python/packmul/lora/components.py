"""Which model of a pipeline each of a LoRA's layers is for."""

from collections.abc import Collection, Mapping

from torch import nn

from packmul import Error

PEFT_PREFIX = "base_model.model."
_DENOISERS = ("transformer", "unet")
_T5 = ("text_encoder_3", "text_encoder_2")
# Each prefix stands for the first of its components that the pipeline has.
_PREFIXES = {
    "transformer.": _DENOISERS,
    "unet.": _DENOISERS[::-1],
    "diffusion_model.": _DENOISERS,
    "model.diffusion_model.": _DENOISERS,
    "lora_transformer_": _DENOISERS,
    "lora_unet_": _DENOISERS[::-1],
    "text_encoder.": ("text_encoder",),
    "text_encoder_2.": ("text_encoder_2",),
    "text_encoder_3.": ("text_encoder_3",),
    "lora_te_": ("text_encoder",),
    "lora_te1_": ("text_encoder",),
    "lora_te2_": ("text_encoder_2",),
    "lora_te3_": _T5,
    "text_encoders.clip_l.transformer.": ("text_encoder",),
    "text_encoders.clip_g.transformer.": ("text_encoder_2",),
    "text_encoders.t5xxl.transformer.": _T5,
}


def models_of(target: object) -> dict[str, nn.Module]:
    """A pipeline's models by name, or a lone model under ""."""
    if isinstance(target, nn.Module):
        return {"": target}
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise Error(
            f"a LoRA goes on a torch.nn.Module or a diffusers pipeline, not {type(target).__name__}"
        )
    return {name: model for name, model in components.items() if isinstance(model, nn.Module)}


def split_prefix(layer: str, components: Collection[str]) -> tuple[str, str]:
    """The component that a name starts with, or "" for none, and the rest of the name.

    Where tools differ in what they call a component, one of `components` is preferred.
    """
    layer = layer.removeprefix(PEFT_PREFIX)
    for prefix, names in ({f"{name}.": (name,) for name in components} | _PREFIXES).items():
        if layer.startswith(prefix):
            known = (name for name in names if name in components)
            return next(known, names[0]), layer.removeprefix(prefix)
    return "", layer


def denoiser_of(components: Collection[str]) -> str:
    """Where names with no prefix go in a pipeline."""
    return next((name for name in _DENOISERS if name in components), _DENOISERS[0])
