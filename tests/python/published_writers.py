"""Has each scheme's own package quantize small models. It runs as a program, given a folder.

Each model's folder also gets `expected.pt`: its tensors as that package decodes them in float32.
The packages lie apart, in a folder of the environment, out of sight of peft and transformers.
"""

import importlib
import json
import sys
import types
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import (
    Fp8Dequantize,
    Fp8Quantize,
    _dequantize_fp8_weight,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

WRITERS = Path(sys.prefix, "checkpoint-writers")
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
}
EXPERTS = SIZES | {"intermediate_size": 64, "num_local_experts": 12, "num_experts_per_tok": 2}
RAGGED_EXPERTS = EXPERTS | {"hidden_size": 192, "intermediate_size": 144, "num_local_experts": 3}
GPT2 = {"vocab_size": 96, "n_positions": 32, "n_embd": 64, "n_layer": 1, "n_head": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | {"attention_bias": True, "tie_word_embeddings": True}),
    "even": ("LlamaForCausalLM", SIZES | {"intermediate_size": 128}),
    "wide": ("LlamaForCausalLM", SIZES | {"hidden_size": 256, "intermediate_size": 384}),
    "ragged": ("LlamaForCausalLM", SIZES | {"hidden_size": 192, "intermediate_size": 272}),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "ragged-mixtral": ("MixtralForCausalLM", RAGGED_EXPERTS),
    "ragged-mixtral-stacked": ("MixtralForCausalLM", RAGGED_EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", EXPERTS),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"bos_token_id": 0, "eos_token_id": 0}),
}


def module_alone(name):
    """Without running its packages' `__init__`, which need an old transformers or a GPU."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(WRITERS.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def as_linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def ranges(weight, groups, bits):
    """Scales and zero points that cover each group. No zero point is 0, which GPTQ's v1 lacks."""
    largest = [weight[:, groups == it].abs().amax(1) for it in range(groups.max() + 1)]
    scales = (torch.stack(largest, 1) / max(1, 2 ** (bits - 1) - 2) * 1.01).half().float()
    return scales, 2 ** (bits - 1) - torch.randint(0, 2, scales.shape).float()


def awq(name, weight, group_size):
    groups = torch.arange(weight.shape[1]) // group_size
    scales, zeros = (it.t().contiguous() for it in ranges(weight, groups, 4))
    kind = module_alone("awq.modules.linear.gemm").WQLinear_GEMM
    layer = kind.from_linear(as_linear(weight), 4, group_size, scales=scales, zeros=zeros)
    decode = module_alone("awq.utils.packing_utils").dequantize_gemm
    return layer.state_dict(), decode(layer.qweight, layer.qzeros, scales, 4, group_size).t()


def gptq(name, weight, bits, group_size, desc_act=False):
    rows, columns = weight.shape
    kind = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    layer = kind(bits, group_size, columns, rows, bias=True)
    groups = layer.g_idx[torch.randperm(columns)] if desc_act else layer.g_idx
    layer.pack(as_linear(weight), *ranges(weight, groups, bits), groups)
    values = layer(torch.eye(columns)).t()
    return layer.state_dict() | {"scales": layer.scales.half()}, values


def gptq_by_layer(name, weight):
    return gptq(name, weight, *((8, 64) if "mlp" in name else (4, 32)))


def bitsandbytes_4bit(name, weight, **options):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(weight, **options)
    parts = {f"weight.{key}": it for key, it in state.as_dict(packed=True).items()}
    # As one row: its CPU kernel errs where blocks span rows.
    state.shape = torch.Size((1, weight.numel()))
    return parts | {"weight": codes}, functional.dequantize_4bit(codes, state).view(weight.shape)


def bitsandbytes_8bit(name, weight):
    from bitsandbytes import functional

    codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
    parts = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, functional.int8_vectorwise_dequant(codes, largest)


def fp8(name, weight, tile=None, scale_fmt="float"):
    config = transformers.FineGrainedFP8Config(weight_block_size=tile, scale_fmt=scale_fmt)
    quantize = Fp8Quantize(types.SimpleNamespace(quantization_config=config))._quantize_one
    # It quantizes only whole tiles.
    (rows, columns), (height, width) = weight.shape[-2:], tile or (1, 1)
    padded = nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    codes, scales = quantize("weight", padded).values()
    codes = codes[..., :rows, :columns]
    values = _dequantize_fp8_weight(codes, scales, tile, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def fp8_by_row(name, weight):
    parts, _ = fp8(name, weight, (1, weight.shape[1]))
    codes, scales = parts.values()
    values = Fp8Dequantize(None)._dequantize_one(codes, scales)
    return {"weight": codes, "weight_scale": scales}, values


def comfy(name, weight, dtype):
    from comfy_kitchen.tensor import QuantizedTensor

    tensor = QuantizedTensor.from_float(weight, "TensorCoreFP8Layout", dtype=dtype)
    text = json.dumps({"format": str(dtype).removeprefix("torch.")})
    described = {"comfy_quant": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    return tensor.state_dict("weight") | described, tensor.dequantize()


def compressed(name, weight, groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize, utils
    from compressed_tensors.utils import match_name

    named = (it for it in groups if any(match_name(name, target) for target in it["targets"]))
    scheme = QuantizationScheme(**next(named, groups[0]))
    args, (rows, columns) = scheme.weights, weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    padded = nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.view(-1, height, padded.shape[1] // width, width)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.view(1), high.view(1)
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
    scale, zero = utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
    if args.type == "int":
        scale = scale.bfloat16()
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    wide = parts | ({"weight_scale": scale.float()} if args.type == "int" else {})
    values = compressor.decompress(wide, scheme)["weight"]
    if args.strategy == "tensor_group":  # which that has rounded to bfloat16
        codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, columns, torch.float32)
        scale, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
        values = dequantize(codes, scale, args=args, global_scale=divisor)
    return parts | {"input_scale": torch.tensor([0.25])}, values


def compressed_case(family, *groups):
    from compressed_tensors.quantization import QuantizationConfig

    formats = {group["format"] for group in groups}
    settings = QuantizationConfig(
        config_groups={f"group_{number}": group for number, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=["lm_head", "re:.*o_proj"],
        quantization_status="compressed",
    )
    return family, settings.model_dump(mode="json"), partial(compressed, groups=groups)


def group(format, targets=("Linear",), **weights):
    return {"format": format, "targets": list(targets), "weights": weights}


def cases():
    """For each, a family of models, its `quantization_config`, and what quantizes a layer."""
    ints, floats = partial(group, "pack-quantized"), partial(group, "float-quantized", type="float")
    fp4 = {"type": "float", "num_bits": 4}
    mx = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    nvfp4 = group("nvfp4-pack-quantized", **fp4, group_size=16, strategy="tensor_group")
    grouped = {"num_bits": 4, "group_size": 32}
    by_compressed_tensors = {
        "int4": ("llama", ints(**grouped)),
        "int4-zeros": ("llama", ints(**grouped, symmetric=False)),
        "int3-zeros": ("llama", ints(num_bits=3, group_size=32, symmetric=False)),
        "int8-channel": ("llama", ints(num_bits=8, strategy="channel")),
        "int8-zeros": ("llama", ints(num_bits=8, group_size=32, symmetric=False)),
        "w8a8": ("llama", group("int-quantized", strategy="channel")),
        "w8a8-zeros": ("llama", group("int-quantized", strategy="tensor", symmetric=False)),
        "w4a8": ("llama", group("int-quantized", **grouped)),
        "fp8-tensor": ("llama", floats(strategy="tensor")),
        "fp8-channel": ("llama", floats(strategy="channel")),
        "fp8-block": ("ragged", floats(strategy="block", block_structure=[128, 128])),
        "nvfp4": ("llama", nvfp4),
        "mxfp4": ("llama", group("mxfp4-pack-quantized", **mx | fp4)),
        "mxfp8": ("llama", group("mxfp8-quantized", **mx)),
        "mixed": (
            "llama",
            ints(**grouped),
            floats(["re:.*self_attn.*"], strategy="channel"),
            ints(["model.layers.0.mlp.up_proj"], num_bits=8, group_size=16),
        ),
        "fp8-experts": ("mixtral", floats(strategy="tensor")),
        "nvfp4-experts": ("mixtral", nvfp4),
    }
    found = {f"ct-{name}": compressed_case(*it) for name, it in by_compressed_tensors.items()}

    for name, family in (("awq", "llama"), ("awq-experts", "mixtral")):
        settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
        found[name] = family, settings, partial(awq, group_size=32)
    for name, family, bits, group_size, desc_act in (
        ("2", "llama", 2, 16, False),
        ("3", "llama", 3, 32, True),
        ("4", "llama", 4, 64, False),
        ("8", "llama", 8, -1, False),
        ("act-order", "llama", 4, 64, True),
        ("gpt2", "gpt2", 4, 32, True),
        ("act-order-experts", "mixtral", 4, 32, True),
    ):
        settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act}
        found[f"gptq-{name}"] = (
            family,
            settings | {"quant_method": "gptq"},
            partial(gptq, **settings),
        )
    dynamic = {"-:.*lm_head": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 64}}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic}
    found["gptq-dynamic"] = "llama", settings, gptq_by_layer

    for name, family, options in (
        ("nf4", "even", {"quant_type": "nf4"}),
        ("fp4", "even", {"quant_type": "fp4", "quant_storage": torch.bfloat16}),
        ("nf4-double", "wide", {"quant_type": "nf4", "compress_statistics": True}),
        ("fp4-double", "llama", {"quant_type": "fp4", "compress_statistics": True}),
        ("spanning", "ragged", {"quant_type": "nf4", "blocksize": 128}),
        ("gpt2", "gpt2", {"quant_type": "nf4"}),
        ("experts", "mixtral", {"quant_type": "nf4"}),
    ):
        settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        found[f"bnb-{name}"] = family, settings, partial(bitsandbytes_4bit, **options)
    found["bnb-int8"] = "llama", {"load_in_8bit": True}, bitsandbytes_8bit

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiled = partial(fp8, tile=(128, 128))
    found["fp8-block"] = "wide", settings, tiled
    found["fp8-ragged"] = "ragged", settings, tiled
    found["fp8-e8m0"] = "wide", settings, partial(tiled, scale_fmt="ue8m0")
    found["fp8-experts"] = "ragged-mixtral", settings, tiled
    found["fp8-stacks"] = "ragged-mixtral-stacked", settings, tiled
    found["fp8-tensor"] = "llama", {"quant_method": "fp8"}, fp8
    found["fp8-row"] = "llama", {"quant_method": "fbgemm_fp8"}, fp8_by_row
    found["comfy-e4m3"] = "llama", {}, partial(comfy, dtype=torch.float8_e4m3fn)
    found["comfy-e5m2"] = "llama", {}, partial(comfy, dtype=torch.float8_e5m2)
    found["gpt-oss"] = "gpt-oss", {"quant_method": "mxfp4"}, None
    return found


def quantize_layers(tensors, quantize, settings, is_transposed):
    stored, expected = dict(tensors), dict(tensors)
    for key, weight in tensors.items():
        name = key.removesuffix(".weight")
        is_ignored = name.endswith(".gate") or ("ignore" in settings and name.endswith("o_proj"))
        if weight.ndim == 2 and ".0." in key and not is_ignored:
            parts, values = quantize(name, weight.t().contiguous() if is_transposed else weight)
            del stored[key]
            stored = {f"{name}.{role}": it for role, it in parts.items()} | stored
            expected[key] = values.float().t() if is_transposed else values.float()
        elif weight.ndim == 3:
            parts, expected[key] = quantize(name, weight)
            stored |= {role.replace("weight", key): it for role, it in parts.items()}
    return stored, expected


def quantize_stacks(tensors):
    stored, expected = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = torch.randint(0, 256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, expected


def write(folder, family, settings, quantize):
    torch.manual_seed(0)
    name, sizes = MODELS[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes))
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(std=0.1)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(folder, save_original_format=not family.endswith("stacked"))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    if quantize is None:
        stored, expected = quantize_stacks(tensors)
    else:
        stored, expected = quantize_layers(tensors, quantize, settings, family == "gpt2")
    stored = {key: it.contiguous() for key, it in stored.items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    torch.save(expected, folder / "expected.pt")
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    assert WRITERS.is_dir(), f"{WRITERS} is missing; `make test-python` installs it"
    sys.path.append(str(WRITERS))
    sys.modules["kernels"] = None  # or bitsandbytes would fetch code from the Hub
    torch.compile = lambda function, **options: function  # which would take bitsandbytes a minute
    with torch.no_grad():
        for case, arguments in cases().items():
            write(Path(sys.argv[1], case), *arguments)
