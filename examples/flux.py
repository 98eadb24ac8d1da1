"""Runs a step of a diffusers Flux transformer from a GGUF file, without its float weights.

    python examples/flux.py flux1-schnell-Q4_K_S.gguf   # as published, or with diffusers' names
    python examples/flux.py                             # makes a small random model first

The loaded transformer also goes into a pipeline: `FluxPipeline.from_pretrained(..., transformer=)`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import packmul


def load_flux(path: Path) -> Any:
    with torch.device("meta"):
        model = FluxTransformer2DModel(**settings_of(path))
    packmul.load_into(model, path)
    return model.eval()


def settings_of(path: Path) -> dict[str, Any]:
    """Such a file has no configuration, but its tensors show the model's sizes."""
    with packmul.load(path) as tensors:
        shapes = {name: tensors.info(name).shape for name in tensors}

    def find(original: str, own: str) -> list[tuple[int, ...]]:
        return [shape for name, shape in shapes.items() if name.endswith((original, own))]

    width, text_width = find("txt_in.weight", "context_embedder.weight")[0]
    return {
        "num_attention_heads": width // 128,
        "joint_attention_dim": text_width,
        "in_channels": find("img_in.weight", "x_embedder.weight")[0][1],
        "num_layers": len(find("img_mod.lin.bias", "norm1.linear.bias")),
        "num_single_layers": len(find("linear1.bias", "proj_mlp.bias")),
        "guidance_embeds": bool(
            find("guidance_in.in_layer.bias", "guidance_embedder.linear_1.bias")
        ),
    }


def write_small_model(path: Path) -> Path:
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=2)
    packmul.quantize_model(model, "q4_k", progress=False)
    packmul.save(model.state_dict(), path, metadata={"general.architecture": "flux-diffusers"})
    return path


def random_inputs(config: Any) -> dict[str, Any]:
    """The latents of a 64 x 64 image, and a prompt of 8 tokens."""
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    return {
        "hidden_states": torch.randn(1, len(grid), config.in_channels),
        "encoder_hidden_states": torch.randn(1, 8, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "img_ids": grid,
        "txt_ids": torch.zeros(8, 3),
        "guidance": torch.tensor([3.5]) if config.guidance_embeds else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="a GGUF of a Flux.1 transformer")
    file = parser.parse_args().file
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model = load_flux(file or write_small_model(Path(folder, "flux.gguf")))

    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{model.num_parameters() / 1e6:.1f} million weights in {size / 1e6:.1f} MB")
    with torch.inference_mode():
        velocity = model(**random_inputs(model.config)).sample
    print(f"One step gives {list(velocity.shape)}, with a deviation of {velocity.std():.3f}")


if __name__ == "__main__":
    main()
