"""Every function of another library that packmul replaces, and the one way in which it does.

A table maps a module to its functions, and each to a replacement in this folder. That is imported
on its first call, and takes the original before the original's own arguments.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial, reduce, wraps
from importlib import import_module
from inspect import Parameter, getattr_static, signature
from types import ModuleType
from typing import Any

from packmul._base import events
from packmul._base.fused_classes import (
    FUSED_BLOCKS,
    FUSED_CLASSES,
    FUSED_ENCODERS,
    FUSED_SEQ2SEQ,
    modeling,
)
from packmul._base.imports import plug

Function = Callable[..., Any]
Patches = dict[str, dict[str, str]]

_FSDP2 = "torch.distributed.fsdp._fully_shard"

#: Readers, which may make the first packed tensor, and functions that programs import by name.
FROM_THE_START: Patches = {
    "accelerate.checkpointing": {"load_model": "for_accelerate.load_model"},
    "peft": {
        "get_peft_model_state_dict": "for_peft.state_dict",
        "peft_model.get_peft_model_state_dict": "for_peft.state_dict",
        "utils.get_peft_model_state_dict": "for_peft.state_dict",
    },
    "safetensors.torch": {"save_file": "for_safetensors.save_file"},
    "sentence_transformers.base.modules.module": {
        "load_safetensors_file": "for_sentence_transformers.load_file",
        "load_safetensors_model": "for_sentence_transformers.load_model",
    },
}
FOR_PACKED_TENSORS: Patches = {
    "accelerate.accelerator": {
        "Accelerator.save_model": "for_accelerate.save_model",
        "clean_state_dict_for_safetensors": "for_accelerate.clean_state_dict",
    },
    "accelerate.utils.other": {
        "clean_state_dict_for_safetensors": "for_accelerate.clean_state_dict",
        "safe_save_file": "for_safetensors.save_file",
    },
    "diffusers.models.modeling_utils": {"ModelMixin.save_pretrained": "for_diffusers.save"},
    "diffusers.pipelines.pipeline_utils": {
        "DiffusionPipeline.save_pretrained": "for_diffusers.save"
    },
    "peft.tuners.tuners_utils": {
        "BaseTuner.merge_adapter": "for_peft.merge",
        "BaseTuner.merge_and_unload": "for_peft.merge",
        "BaseTuner.unmerge_adapter": "for_peft.merge",
    },
    "peft.utils.other": {"ModulesToSaveWrapper.update": "for_peft.copy_module"},
    "sentence_transformers.base.model": {"BaseModel.save": "for_sentence_transformers.save"},
    "sentence_transformers.base.modules.module": {
        "save_safetensors_model": "for_sentence_transformers.save_model"
    },
    "sentence_transformers.sentence_transformer.modules.static_embedding": {
        "save_safetensors_file": "for_safetensors.save_file"
    },
    "torch.nn.modules.module": {"is_traceable_wrapper_subclass": "for_torch.is_swapped"},
    "transformers.modeling_utils": {
        "PreTrainedModel.save_pretrained": "for_transformers.save",
        "safe_save_file": "for_safetensors.save_file",
    },
}
FOR_FUSED_MODELS: Patches = {
    modeling(family): {
        f"{decoder}.forward": "for_fusion.decoder_forward",
        f"{layer}.forward": "for_fusion.layer_forward",
        f"{with_head}.forward": "for_fusion.head_forward",
    }
    for family, (decoder, layer, with_head) in FUSED_CLASSES.items()
} | {
    "transformers.generation.utils": {
        "GenerationMixin._assisted_decoding": "for_fusion.assisted",
        "GenerationMixin._beam_search": "for_fusion.beam_search",
        "GenerationMixin._sample": "for_fusion.sample",
    }
}
FOR_FUSED_MODELS[modeling("gemma3")] |= {
    "Gemma3ForConditionalGeneration.forward": "for_fusion.head_forward",
    "Gemma3Model.forward": "for_fusion.multimodal_forward",
}
FOR_FUSED_ENCODERS: Patches = {
    modeling(family): {
        f"{encoder}.forward": "for_fusion.encoder_forward",
        f"{layer}.forward": "for_fusion.encoder_layer_forward",
    }
    for family, (encoder, layer) in FUSED_ENCODERS.items()
}
FOR_FUSED_MODELS |= {
    modeling(family): {
        f"{decoder}.forward": "for_fusion.decoder_forward",
        f"{layer}.forward": "for_fusion.layer_forward",
    }
    for family, (decoder, layer) in FUSED_SEQ2SEQ.items()
    if family != "t5"
}
FOR_FUSED_ENCODERS[modeling("t5")] = {
    "T5Block.forward": "for_fusion.either_layer_forward",
    "T5Stack.forward": "for_fusion.either_forward",
}
FOR_FUSED_BLOCKS: Patches = {
    home: {f"{name}.forward": "for_blocks.block_forward" for name in names}
    for home, names in FUSED_BLOCKS.items()
}
FOR_PACKED_SHARDS: Patches = {
    "torch.distributed": {"_broadcast_coalesced": "distributed.collectives.broadcast_coalesced"},
    "torch.distributed._state_dict_utils": {
        "_broadcast_tensors": "distributed.collectives.broadcast_tensors"
    },
    "torch.distributed.checkpoint._state_dict_stager": {
        "StateDictStager._offload_tensor": "distributed.collectives.offload_tensor"
    },
    f"{_FSDP2}._fsdp_param": {
        "FSDPParam._init_sharded_param": "distributed.frozen.make_shard",
        "FSDPParam._sharded_local_tensor": "distributed.frozen.local_tensor",
        "FSDPParam.reset_sharded_param": "distributed.frozen.make_shard",
    },
    "torch.distributed.tensor.placement_types": {
        "Replicate._make_replicate_tensor": "distributed.collectives.replicate",
        "Shard._shard_tensor": "distributed.collectives.scatter",
        "Shard._to_replicate_tensor": "distributed.collectives.gather",
        "_StridedShard._shard_tensor": "distributed.collectives.scatter_strided",
        "_StridedShard._to_replicate_tensor": "distributed.collectives.gather",
    },
}
FOR_PREPARED_LAYERS: Patches = {
    f"{_FSDP2}._fsdp_param": {
        "FSDPParam._sharded_local_tensor": "distributed.prepared.local_tensor"
    },
    f"{_FSDP2}._fsdp_param_group": {"FSDPParamGroup.unshard": "distributed.prepared.unshard"},
}


def schedule() -> None:
    apply(FROM_THE_START)
    events.FIRST_PACKED_TENSOR.append(_apply_for_packed_tensors)
    events.FIRST_PREPARED_LAYER.append(partial(apply, FOR_PREPARED_LAYERS))


def _apply_for_packed_tensors() -> None:
    import torch.distributed

    for patches in FOR_PACKED_TENSORS, FOR_FUSED_MODELS, FOR_FUSED_ENCODERS, FOR_FUSED_BLOCKS:
        apply(patches)
    if torch.distributed.is_available():
        apply(FOR_PACKED_SHARDS)


def apply(patches: Patches) -> None:
    """To each module: now if it is imported, else as soon as it is."""
    for module, replacements in patches.items():
        for path, replacement in replacements.items():
            plug(module, partial(_replace, path, replacement))


def _replace(path: str, replacement: str, module: ModuleType) -> None:
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, module)
    found, held = getattr(owner, name), getattr_static(owner, name)
    patched = partial(_patched, f"{module.__name__}.{path}", replacement)
    if isinstance(held, property):
        setattr(owner, name, property(patched(found.fget)))
    elif isinstance(held, classmethod):
        setattr(owner, name, classmethod(patched(found.__func__)))
    else:
        setattr(owner, name, patched(found))


def _patched(target: str, replacement: str, original: Function) -> Function:
    chosen = cache(partial(choose, target, replacement, original))
    is_forward = target.endswith(".forward")

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # A trace takes a model's own operators, and could not follow an import.
        if is_forward and sys.modules["torch"].compiler.is_compiling():
            return original(*args, **kwargs)
        return chosen()(*args, **kwargs)

    return call


def choose(target: str, replacement: str, original: Function) -> Function:
    """The replacement, unless it would misread the arguments. Float models must still work."""
    module, _, name = replacement.rpartition(".")
    ours = partial(getattr(import_module(f"{__package__}.{module}"), name), original)
    expected = _positional_names(ours)
    try:
        found = _positional_names(original)
    except ValueError:  # written in C++
        return ours
    if found[: len(expected)] == expected:
        return ours
    warnings.warn(
        f"packmul cannot plug into this {target}: it takes {found}, not {expected}. "
        "Packed weights will not work with it until you upgrade packmul.",
        stacklevel=3,
    )
    return original


def _positional_names(function: Function) -> list[str]:
    parameters = signature(function).parameters.values()
    return [it.name for it in parameters if it.kind <= Parameter.POSITIONAL_OR_KEYWORD]
