"""The quantizer that transformers calls as it loads and saves. Importing this registers it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from packmul import Error, PackedTensor
from packmul.checkpoints.safetensors import flat, layout
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.integrations import weights
from packmul.integrations.config import PackmulConfig
from packmul.integrations.saving import postponed, save_staged
from packmul.models.fusing import set_fused

# Where other ranks wait for the one that writes.
_BARRIER = "barrier_after_gathered_checkpoint_save"


class PackmulQuantizer(weights.QuantizerBase, HfQuantizer):
    def __init__(
        self,
        quantization_config: PackmulConfig,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(quantization_config, **options)
        self._state_dict = state_dict  # to save in place of the model's
        self._forget_load()

    def _forget_load(self) -> None:
        self._value_bytes: dict[int, float] = {}  # by the id of the parameter on meta
        self._own_names: list[str] = []  # only while a checkpoint of packed weights is read
        # transformers would replace an operation's error with one that names no cause.
        self._errors: list[Error] = []
        self._file: Path | None = None

    def is_serializable(self) -> bool:
        return True

    # Placing

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._value_bytes.get(id(param), param.element_size())

    # Loading

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files, sizes = [Path(file) for file in options.get("checkpoint_files") or ()], {}
        self._watch(files)
        if not self.pre_quantized:
            ties = model.all_tied_weights_keys
            self._packer = self.quantization_config.packer(model, {*ties, *ties.values()})
            sizes = self._packer.value_bytes
        elif files and files[0].suffix == ".safetensors":
            sizes, self._file = SafetensorsHeader(files).value_bytes(), files[0]
            self._own_names = list(model.state_dict()) if sizes else []
        # The checkpoint may be of the model with or without its head.
        prefix = f"{model.base_model_prefix}."
        sizes = {name.removeprefix(prefix): size for name, size in sizes.items()}
        for name, parameter in model.named_parameters():
            if (size := sizes.get(name.removeprefix(prefix))) is not None:
                self._value_bytes[id(parameter)] = size

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self._will_pack(param_name)

    def get_quantize_ops(self) -> Any:
        from packmul.integrations.operations import Pack

        assert self._packer is not None
        return Pack(self._packer, self._errors.append)

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        """Packed weights are saved under the model's own names, so nothing may convert those."""
        if not self._own_names:
            return weight_conversions
        from packmul.integrations.operations import assembling_converter, is_renaming

        renamings = filter(is_renaming, weight_conversions)
        harmless = [it for it in renamings if _keeps_names(it, self._own_names)]
        return [*harmless, assembling_converter(self._errors.append)]

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        from packmul.integrations.operations import Assemble

        operation, *_ = getattr(converter, "operations", [None])
        if not isinstance(operation, Assemble):
            return super().get_new_dtype(converter, param, dtype)
        operation.dtype = dtype  # each weight has its own copy of the converter
        return None

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if self._errors:
            raise Error(f"{self._file}: {self._errors[0]}") if self._file else self._errors[0]
        if self._own_names:
            model._weight_conversions = None
        self._forget_load()
        set_fused(model, self.quantization_config.fuse)
        self._finish_loading(model)
        model.config.quantization_config = self.quantization_config
        return model

    # Saving

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return self._state_dict, {}
        tensors = dict(model.state_dict() if self._state_dict is None else self._state_dict)
        _drop_declared_ties(tensors, model.get_expanded_tied_weights_keys(all_submodels=True))
        packed = {name: it for name, it in tensors.items() if isinstance(it, PackedTensor)}
        # transformers loads each name alone, so other ties need bytes of their own.
        stored = flat.flatten(packed, share=False)
        return tensors | stored, {layout.VERSION_KEY: str(layout.VERSION)}


@contextmanager
def _ready_to_save(model: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Around the staged save of a model."""
    with ExitStack() as stack:
        if (barrier := getattr(model, _BARRIER, None)) is not None:
            stack.enter_context(postponed(model, _BARRIER, barrier))
        if arguments.get("push_to_hub"):
            upload = _uploader(model, arguments["save_directory"])
            stack.enter_context(postponed(model, "_upload_modified_files", upload))
        stack.enter_context(_as_its_weights(model, arguments))
        yield


def _uploader(model: Any, folder: str | os.PathLike[str]) -> Callable[..., object]:
    """Uploads what changes in the real folder from now on, whichever folder it is given."""
    upload = model._upload_modified_files
    before = model._get_files_timestamps(folder) if os.path.isdir(folder) else {}
    return lambda _, repository, __, **options: upload(folder, repository, before, **options)


@contextmanager
def _as_its_weights(model: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, the model's quantizer and configuration agree with its weights."""
    config, attributes = None, dict[str, object](hf_quantizer=None)
    if weights.has_packed_weights(model):
        config = weights.config_to_save(model)
        quantizer = PackmulQuantizer(config, arguments.get("state_dict"))
        # Undoing a checkpoint's conversions would split and transpose the blocks' bytes.
        attributes = {"hf_quantizer": quantizer, "_weight_conversions": []}
        # A table that the model would compute again is no longer that table once it is packed.
        held, ignored = model.state_dict(), model._keys_to_ignore_on_save or ()
        plain = [name for name in ignored if not isinstance(held.get(name), PackedTensor)]
        attributes["_keys_to_ignore_on_save"] = plain
    with (
        weights.replaced(model, **attributes),
        weights.replaced(model.config, quantization_config=config),
    ):
        yield


def _keeps_names(renaming: Any, names: list[str]) -> bool:
    trial = deepcopy(renaming)  # a match changes it
    return all(trial.rename_source_key(name)[0] == name for name in names)


def _drop_declared_ties(tensors: dict[str, Tensor], ties: Mapping[str, str]) -> None:
    """Of packed weights, whose memory transformers cannot see."""
    packed = {
        name: flat.identity(it) for name, it in tensors.items() if isinstance(it, PackedTensor)
    }
    for target, source in ties.items():
        if target in packed and packed[target] == packed.get(source):
            del tensors[target]


save = partial(save_staged, "save_directory", _ready_to_save)

register_quantization_config(layout.METHOD)(PackmulConfig)
register_quantizer(layout.METHOD)(PackmulQuantizer)
