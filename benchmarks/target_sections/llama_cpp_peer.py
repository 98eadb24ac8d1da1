"""llama.cpp on the very blocks of a packed Llama model."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

import packmul

Generate = Callable[[Sequence[int], int], Tensor]
"""Reads a prompt, picks so many tokens, and returns the logits of the first."""


def save(model: Any, path: Path) -> None:
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {}
    for name, value in model.named_parameters():
        tensor = value.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            order = torch.arange(len(tensor)).view(-1, 2, config.head_dim // 2).mT.flatten()
            tensor = packmul.from_blocks(tensor.to_blocks()[order], tensor.format, tensor.shape)
        tensors[names.get_name(name, (".weight",))] = tensor.float()
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    packmul.save(tensors, path, metadata | {f"llama.{key}": it for key, it in sizes.items()})


@llama_cpp.llama_log_callback
def _no_log(level: int, text: bytes, context: Any) -> None:
    pass


@contextlib.contextmanager
def opened(path: Path, most_tokens: int) -> Iterator[dict[str, Generate]]:
    """With its defaults, which repack the weights, and with each kind of attention."""
    llama_cpp.llama_log_set(_no_log, None)
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    if not model:
        raise packmul.Error(f"llama.cpp cannot load {path}")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(llama_cpp.llama_model_free, model)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        peers: dict[str, Generate] = {}
        for name in ("ENABLED", "DISABLED"):
            options = llama_cpp.llama_context_default_params()
            options.n_ctx = options.n_batch = options.n_ubatch = most_tokens
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            options.flash_attn_type = getattr(llama_cpp, f"LLAMA_FLASH_ATTN_TYPE_{name}")
            context = llama_cpp.llama_init_from_model(model, options)
            cleanup.callback(llama_cpp.llama_free, context)
            peers[f"llama.cpp, flash attention {name}"] = functools.partial(
                _generate, context, size
            )
        yield peers


def _generate(context: Any, vocabulary: int, prompt: Sequence[int], steps: int) -> Tensor:
    def logits_after(tokens: Sequence[int]) -> Any:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(tokens))):
            raise packmul.Error("llama.cpp failed to decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,))

    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    logits = logits_after(prompt)
    first = torch.tensor(logits)
    for _ in range(steps - 1):
        logits = logits_after([int(logits.argmax())])
    return first
