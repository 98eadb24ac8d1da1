"""llama.cpp on the very blocks of a packed Llama model."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

import packmul

_DEFAULT_BATCH = 512
_ON = {True: "on", False: "off"}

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
def opened(
    path: Path, most_tokens: int, repackings: Sequence[bool]
) -> Iterator[dict[str, Generate]]:
    """In each of its settings, since the best differs from case to case.

    Repacked weights, the default, generate faster, but turn off its tiled path for prompts.
    """
    llama_cpp.llama_log_set(_no_log, None)
    batches = sorted({min(most_tokens, _DEFAULT_BATCH), most_tokens})
    peers: dict[str, Generate] = {}
    with contextlib.ExitStack() as cleanup:
        for repacks in repackings:
            model = _load(path, repacks)
            cleanup.callback(llama_cpp.llama_model_free, model)
            size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
            for flash, batch in itertools.product((True, False), batches):
                context = _context(model, most_tokens, batch, flash)
                cleanup.callback(llama_cpp.llama_free, context)
                name = f"repacking {_ON[repacks]}, flash attention {_ON[flash]}, batch {batch}"
                peers[name] = functools.partial(_generate, context, size)
        yield peers


def _load(path: Path, repacks: bool) -> Any:
    options = llama_cpp.llama_model_default_params()
    options.use_extra_bufts = repacks
    if not (model := llama_cpp.llama_model_load_from_file(bytes(path), options)):
        raise packmul.Error(f"llama.cpp cannot load {path}")
    return model


def _context(model: Any, tokens: int, batch: int, flash: bool) -> Any:
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = tokens
    options.n_ubatch = batch
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.flash_attn_type = (
        llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        if flash
        else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    )
    return llama_cpp.llama_init_from_model(model, options)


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
