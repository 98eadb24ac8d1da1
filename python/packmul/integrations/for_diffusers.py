"""The quantizer that diffusers calls as it loads and saves. Importing this registers it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from packmul import Error, PackedTensor
from packmul._base.internals import parameters_of
from packmul.checkpoints.safetensors import flat, layout
from packmul.checkpoints.safetensors.header import SafetensorsHeader
from packmul.checkpoints.safetensors.reading import SafetensorsCheckpoint
from packmul.integrations import weights
from packmul.integrations.config import PackmulConfig
from packmul.integrations.saving import postponed, save_staged
from packmul.models.fusing import set_fused
from packmul.models.placing import ValueSize


class PackmulQuantizer(weights.QuantizerBase, DiffusersQuantizer):
    is_serializable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._forget_load()

    def _forget_load(self) -> None:
        self._value_bytes: dict[str, float] = {}
        self._checkpoint: SafetensorsCheckpoint | None = None
        self._names: dict[str, str] = {}  # by the one key that stands for each tensor
        # Tied names give one stored tensor, and get one parameter.
        self._parameters: dict[object, tuple[Tensor, nn.Parameter]] = {}

    # Placing

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, Any]:
        return {name: ValueSize(size) for name, size in self._value_bytes.items()}

    # Loading

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        self._watch(checkpoint_files)
        if not any(map(layout.is_reserved, loaded_keys)):
            return loaded_keys
        header = SafetensorsHeader([Path(file) for file in checkpoint_files])
        self._checkpoint, self._value_bytes = SafetensorsCheckpoint(header), header.value_bytes()
        self._names = {
            name + layout.SUFFIX if name + layout.SUFFIX in header.entries else name: name
            for name in header.tensors
        }
        return list(header.tensors)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        # from_single_file, which alone passes the tensors, calls every file quantized.
        is_single_file = "state_dict" in options and self.quantization_config.format is not None
        if is_single_file or not self.pre_quantized:
            self._packer = self.quantization_config.packer(model)
            self._value_bytes = self._packer.value_bytes

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A weight comes with the shard that describes it, wherever its other parts are."""
        if (checkpoint := self._checkpoint) is None:
            return flat.unflatten(state_dict)
        names = (self._names[key] for key in state_dict if key in self._names)
        return {name: checkpoint[name] for name in names}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, state_dict: Any, **options: Any
    ) -> bool:
        return self._will_pack(param_name) or isinstance(state_dict[param_name], PackedTensor)

    def check_quantized_param_shape(self, name: str, needed: Tensor, stored: Tensor) -> None:
        raise Error(
            f"tensor {name!r} has the shape {list(stored.shape)}, but the model needs "
            f"{list(needed.shape)}"
        )

    def create_quantized_param(  # type: ignore[override]
        self,
        model: Any,
        values: Tensor,
        name: str,
        device: Any,
        state_dict: Mapping[str, Tensor],
        *args: Any,
        **options: Any,
    ) -> None:
        layer, _, attribute = name.rpartition(".")
        module = model.get_submodule(layer)
        if isinstance(stored := state_dict[name], PackedTensor):
            values = stored.to(device, values.dtype)  # as before diffusers made it contiguous
            if attribute in parameters_of(module):
                key = id(stored), values.dtype, values.device
                fresh = stored, nn.Parameter(values, requires_grad=False)
                _, values = self._parameters.setdefault(key, fresh)
        elif self._packer is not None:
            values = self._packer.receive(name, values)
            values = nn.Parameter(values.to(device), not isinstance(values, PackedTensor))
        setattr(module, attribute, values)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if self._checkpoint is not None:
            self._checkpoint.close()
        self._forget_load()
        set_fused(model, self.quantization_config.fuse)
        self._finish_loading(model)
        model.register_to_config(quantization_config=self.quantization_config)
        return model

    # Saving

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if not safe_serialization:  # torch.save takes packed weights as they are
            return state_dict, {}
        return flat.flatten(state_dict), {layout.VERSION_KEY: str(layout.VERSION)}


@contextmanager
def _ready_to_save(owner: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Around the staged save of a model or a pipeline."""
    with ExitStack() as stack:
        if arguments.get("push_to_hub"):
            upload = partial(owner._upload_folder, arguments["save_directory"])
            stack.enter_context(
                postponed(owner, "_upload_folder", lambda _, *rest, **more: upload(*rest, **more))
            )
        if isinstance(owner, nn.Module):
            stack.enter_context(_as_its_weights(owner, arguments))
        yield


@contextmanager
def _as_its_weights(model: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, the model's quantizer and configuration agree with its weights."""
    settings = {key: value for key, value in model.config.items() if key != "quantization_config"}
    quantizer = None
    if weights.has_packed_weights(model):
        if arguments.get("use_flashpack"):
            raise Error("FlashPack cannot hold packed weights; save them as safetensors")
        settings["quantization_config"] = weights.config_to_save(model)
        quantizer = PackmulQuantizer(settings["quantization_config"])
    with weights.replaced(model, hf_quantizer=quantizer, _internal_dict=FrozenDict(settings)):
        yield


save = partial(save_staged, "save_directory", _ready_to_save)

AUTO_QUANTIZATION_CONFIG_MAPPING[layout.METHOD] = PackmulConfig
AUTO_QUANTIZER_MAPPING[layout.METHOD] = PackmulQuantizer
