"""The model families of llama.cpp, each described once for reading and for writing.

To add one, subclass `Architecture` or `Decoder` in a file of its own, and list it here.
"""

from typing import Any

from packmul import Error
from packmul.models.architectures import gemma, gpt2, llama, qwen, t5
from packmul.models.architectures.base import Architecture, Description, NoLayout

ARCHITECTURES: dict[str, Architecture] = {
    it.name: it()
    for it in (
        *(llama.Llama, qwen.Qwen2, qwen.Qwen2Moe, qwen.Qwen3, qwen.Qwen3Moe),
        *(gemma.Gemma, gemma.Gemma2, gemma.Gemma3, gpt2.Gpt2, t5.T5, t5.T5Encoder),
    )
}


def architecture_named(name: str) -> Architecture:
    """By a file's `general.architecture`."""
    if name not in ARCHITECTURES:
        found = f"its architecture is {name!r}" if name else "it names no architecture"
        raise Error(
            f"{found}, and packmul knows {', '.join(ARCHITECTURES)}. packmul.load_into fills any "
            "model that you build, from a file that uses the model's own tensor names"
        )
    return ARCHITECTURES[name]


def writers_of(model_type: object) -> list[Architecture]:
    if found := [it for it in ARCHITECTURES.values() if model_type in it.written_from]:
        return found
    raise NoLayout(f"packmul has no llama.cpp layout for {model_type or 'this'} models")


def describe(config: Any) -> Description:
    """Raises `NoLayout` if llama.cpp would compute something else."""
    text = getattr(config, "text_config", config)
    return next(it for it in writers_of(config.model_type) if it.holds(text)).write(text)
