"""Moving, offloading, casting and copying whole packed models. The CPU is the only device."""

import copy
import gc
import weakref

import accelerate
import diffusers
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import set_module_tensor_to_device
from torch.utils._python_dispatch import TorchDispatchMode

import packmul
from accuracy import error
from packmul import PackedTensor
from tiny_models import build, dense_twin, formats, output, packed

pytestmark = pytest.mark.usefixtures("exact")

CPU = torch.device("cpu")
# Tied, transposed, stacked, and stacked transposed weights.
FAMILIES = ["llama", "gpt2", "mixtral", "gpt-oss"]


class Case:
    """A packed model, and what it was like before anything moved."""

    def __init__(self, family):
        # Offloaded layers run unfused, and must give the same bits.
        self.family, self.model = family, packed(family, fuse=False)
        self.formats, self.expected = formats(self.model), output(self.model, family)

    def check(self, model=None):
        """Twice, because offloading puts the weights away after the first call."""
        model = self.model if model is None else model
        with packmul.fallbacks("error"):
            for _ in range(2):
                assert torch.equal(output(model, self.family), self.expected)
        assert formats(model) == self.formats

    def layers(self):
        """Names of modules that hold all of the model's tensors, each once."""
        base = self.model.base_model_prefix
        return [
            *(f"{base}.{name}" for name, _ in self.model.base_model.named_children()),
            "lm_head",
        ]


@pytest.fixture(params=FAMILIES)
def case(request):
    return Case(request.param)


def is_tied(model):
    return model.lm_head.weight is model.get_input_embeddings().weight


def blocks(weight):
    return (weight if weight.stride(-1) == 1 else weight.mT).to_blocks()


class TestAccelerate:
    def test_cpu_offload_and_back(self, case):
        accelerate.cpu_offload(case.model, CPU)
        case.check()
        assert all(weight.is_meta for weight in case.model.parameters())
        remove_hook_from_submodules(case.model)
        assert not any(weight.is_meta for weight in case.model.parameters())
        case.check()

    def test_cpu_offload_with_hook(self, case):
        was_tied = is_tied(case.model)
        _, hook = accelerate.cpu_offload_with_hook(case.model, CPU)
        case.check()
        hook.offload()
        case.check()
        assert is_tied(case.model) == was_tied

    @pytest.mark.parametrize(
        "offloaded", [slice(0), slice(1), slice(-1, None), slice(None)], ids=str
    )
    def test_dispatch_model(self, case, offloaded):
        """accelerate takes the device object for an accelerator, and its name for offloading."""
        layers = case.layers()
        places = dict.fromkeys(layers, CPU) | dict.fromkeys(layers[offloaded], "cpu")
        accelerate.dispatch_model(case.model, places, main_device=CPU, force_hooks=True)
        case.check()
        assert any(weight.is_meta for weight in case.model.parameters()) == bool(layers[offloaded])

    def test_generation_while_offloaded(self):
        model, prompt = packed("gpt2"), torch.tensor([[3, 9, 27]])
        expected = model.generate(prompt, max_new_tokens=4)
        accelerate.cpu_offload(model, CPU)
        assert torch.equal(model.generate(prompt, max_new_tokens=4), expected)

    @pytest.mark.parametrize("is_partial", [False, True])
    def test_disk_offload_goes_through_dense_values(self, case, dtype, is_partial, tmp_path):
        model, layers = case.model.to(dtype), case.layers()
        expected = output(dense_twin(model), case.family)
        if is_partial:
            places = dict.fromkeys(layers, "disk") | {layers[0]: "cpu"}
            accelerate.dispatch_model(model, places, offload_dir=tmp_path)
        else:
            accelerate.disk_offload(model, tmp_path, CPU)
        for _ in range(2):
            assert error(output(model, case.family), expected) < 10 * torch.finfo(dtype).eps

    def test_offloading_to_a_file_of_packed_weights(self, case, dtype, tmp_path):
        case.expected = output(case.model.to(dtype), case.family)
        packmul.save(case.model.state_dict(), tmp_path / "weights.safetensors")
        with packmul.load(tmp_path / "weights.safetensors") as stored:
            accelerate.cpu_offload(case.model, CPU, state_dict=stored)
            case.check()
        assert all(weight.is_meta for weight in case.model.parameters())

    def test_set_module_tensor_to_device(self, case):
        values = case.model.state_dict()
        for name in case.formats:
            set_module_tensor_to_device(case.model, name, "meta")
        assert formats(case.model) == case.formats
        assert all(case.model.get_parameter(name).is_meta for name in case.formats)
        for name in case.formats:
            set_module_tensor_to_device(case.model, name, CPU, values[name])
        case.check()

    def test_set_module_tensor_to_device_packs_a_float_model(self, case):
        with accelerate.init_empty_weights():
            model = build(case.family)
        for name, value in case.model.state_dict().items():
            set_module_tensor_to_device(model, name, CPU, value)
        case.check(model)


class PinningAccelerator(TorchDispatchMode):
    """Answers for plain tensors what only a machine with an accelerator can."""

    def __init__(self):
        super().__init__()
        self.pinned, self.recorded = {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if PackedTensor in types:
            return NotImplemented
        if operator in (torch.ops.aten.pin_memory.default, torch.ops.aten._pin_memory.default):
            pinned = args[0].clone()
            return self.pinned.setdefault(pinned.data_ptr(), pinned)
        if operator is torch.ops.aten.is_pinned.default:
            return args[0].data_ptr() in self.pinned
        if operator is torch.ops.aten.record_stream.default:
            return self.recorded.add(args[0].data_ptr())
        return operator(*args, **kwargs or {})


def test_streaming_from_pinned_memory(case, monkeypatch):
    """The steps of diffusers' group offloading with a stream."""
    # The method would start the accelerator's driver before it calls this operator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: torch.ops.aten.pin_memory(self))
    with PinningAccelerator() as accelerator, packmul.fallbacks("error"):
        for weight in case.model.parameters():
            assert not weight.is_pinned()
            pinned = weight.data.cpu().pin_memory()
            assert pinned.is_pinned()
            weight.data = pinned.to(CPU, non_blocking=True)
            weight.data.record_stream(torch.Stream(CPU))
    assert accelerator.recorded == accelerator.pinned.keys()
    case.check()


class TestDiffusers:
    def test_layerwise_casting_leaves_packed_weights_as_they_are(self):
        case = Case("flux")
        dense = dense_twin(case.model)
        for model in (case.model, dense):
            model.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.float32)
        # Of a packed layer only the bias is rounded.
        with packmul.fallbacks("error"):
            loss = error(output(case.model, "flux"), case.expected)
        assert 0 < loss < error(output(dense, "flux"), case.expected) / 2
        assert formats(case.model) == case.formats

    @pytest.mark.filterwarnings("ignore:TypedStorage")
    def test_group_offloading_to_disk_is_refused_and_loses_nothing(self, tmp_path):
        case = Case("flux")
        # Newer releases of diffusers refuse first.
        with pytest.raises((RuntimeError, ValueError), match=r"no dense memory|PackedTensor"):
            diffusers.hooks.apply_group_offloading(
                case.model, CPU, CPU, "leaf_level", offload_to_disk_path=str(tmp_path)
            )
        assert not list(tmp_path.iterdir())
        case.check()


class TestModule:
    def test_meta_frees_the_bytes_and_keeps_the_sizes(self, case):
        size, tiles = (
            case.model.get_memory_footprint(),
            weakref.ref(case.model.lm_head.weight._tiles),
        )
        case.model.to("meta")
        gc.collect()
        assert tiles() is None
        assert (formats(case.model), case.model.get_memory_footprint()) == (case.formats, size)

    def test_a_model_on_meta_gives_shapes(self):
        model = packed("flux").to("meta")
        with torch.device("meta"):
            shapes = {"hidden_states": (2, 7, 32), "encoder_hidden_states": (2, 5, 64)}
            shapes |= {"pooled_projections": (2, 64), "timestep": (2,)}
            shapes |= {"img_ids": (7, 3), "txt_ids": (5, 3)}
            result = model(**{name: torch.empty(shape) for name, shape in shapes.items()}).sample
        assert (result.is_meta, result.shape) == (True, (2, 7, 32))

    def test_to_meta_and_back(self):
        case = Case("gpt2")
        saved = case.model.state_dict()
        case.model.to("meta").load_state_dict(saved, assign=True)
        case.check()
        case.model.to("meta").to_empty(device=CPU).load_state_dict(saved)
        case.check()

    def test_to_float64_and_back(self, case):
        dense = dense_twin(case.model).double()
        if case.family in ("mixtral", "gpt-oss"):  # PyTorch has no grouped product in float64
            for model in (case.model, dense):
                model.set_experts_implementation("eager")
            case.expected = output(case.model, case.family)
        assert error(output(case.model.double(), case.family), output(dense, case.family)) < 1e-6
        case.check(case.model.float())

    def test_moving_by_data_keeps_the_parameters(self, case):
        before, other = list(case.model.parameters()), packed(case.family, "q4_0", fuse=False)
        old = weakref.ref(case.model.lm_head.weight._tiles)
        for weight, new in zip(before, other.parameters(), strict=True):
            weight.data = new.data.to(CPU, non_blocking=True)
        assert all(a is b for a, b in zip(before, case.model.parameters(), strict=True))
        case.formats, case.expected = formats(other), output(other, case.family)
        case.check()
        assert old() is None

    def test_a_cast_keeps_bytes_and_ties(self, case, dtype):
        before = {name: blocks(case.model.get_parameter(name)) for name in case.formats}
        was_tied = is_tied(case.model)
        case.model.to(dtype)
        assert (case.model.dtype, is_tied(case.model)) == (dtype, was_tied)
        for name, stored in before.items():
            assert torch.equal(blocks(case.model.get_parameter(name)), stored)
        with packmul.fallbacks("error"):
            actual = output(case.model, case.family)
        expected = output(dense_twin(case.model), case.family)
        assert error(actual, expected) < 10 * torch.finfo(dtype).eps

    def test_a_deep_copy_is_independent(self, case):
        twin = copy.deepcopy(case.model)
        assert is_tied(twin) == is_tied(case.model)
        case.check(twin)
        twin.load_state_dict(build(case.family).state_dict())
        assert error(output(twin, case.family), case.expected) > 0.1
        case.check()


class TestLoadStateDict:
    @pytest.mark.parametrize("assign", [False, True])
    def test_packed_into_packed_brings_its_format(self, case, assign):
        model = packed(case.family, "q4_0", fuse=False)
        model.load_state_dict(case.model.state_dict(), assign=assign)
        case.check(model)

    def test_floats_are_quantized_as_quantize_model_does(self, case):
        floats = build(case.family)
        case.model.load_state_dict(floats.state_dict())
        packmul.quantize_model(floats, "q8_0", pure=True, fuse=False, progress=False)
        case.expected = output(floats, case.family)
        case.check()

    def test_assigned_floats_take_the_place_of_packed_weights(self, case):
        floats = build(case.family)
        case.model.load_state_dict(floats.state_dict(), assign=True)
        case.formats, case.expected = {}, output(floats, case.family)
        case.check()

    def test_packed_into_floats(self, case):
        model = build(case.family)
        model.load_state_dict(case.model.state_dict())
        assert error(output(model, case.family), case.expected) < 1e-5

    @pytest.mark.parametrize("is_empty", [False, True])
    def test_assigned_packed_weights_pack_a_float_model(self, case, is_empty):
        with accelerate.init_empty_weights() if is_empty else CPU:
            model = build(case.family)
        model.load_state_dict(case.model.state_dict(), assign=True)
        case.check(model)

    def test_assigned_ties_are_still_counted_once(self):
        source, model = packed("llama"), build("llama")
        model.load_state_dict(source.state_dict(), assign=True)
        assert not is_tied(model)
        report = packmul.quantize_model(model, "q8_0", pure=True, progress=False)
        assert report["model.embed_tokens"].tied == ("lm_head.weight",)
        assert report.bytes_after == sum(weight.nbytes for weight in source.parameters())

    @pytest.mark.parametrize("has_adapter", [False, True])
    def test_weights_that_only_share_their_bytes_are_not_tied(self, has_adapter):
        model = packed("llama")
        model.lm_head.weight = PackedTensor(model.lm_head.weight.scaled(1 if has_adapter else 2))
        if has_adapter:
            model.lm_head.weight.add_adapter("style", torch.randn(2, 64), torch.randn(100, 2))
        assert packmul.quantize_model(model, "q8_0", progress=False)["lm_head"].tied == ()
