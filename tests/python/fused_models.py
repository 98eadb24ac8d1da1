"""A small model of each family that can be fused, beside its unfused twin."""

import contextlib
import copy

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import packmul
from packmul.fusion.programs import Stretch
from packmul.fusion.steps import Steps

DECODER = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 0,
}
SLIDING = {"sliding_window": 37}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT2 = {"vocab_size": 128, "n_embd": 64, "n_layer": 3, "n_head": 2, "initializer_range": 0.15}
FAMILIES = {
    "llama": DECODER,
    "mistral": DECODER | SLIDING,
    "mixtral": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": DECODER | MIXED | {"use_sliding_window": True},
    "qwen2_moe": DECODER | EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": DECODER,
    "qwen3_moe": DECODER | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "gemma": DECODER,
    "gemma2": DECODER | MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": DECODER | MIXED | {"query_pre_attn_scalar": 16},
    "gpt2": GPT2 | {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0},
}


def float_model(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | settings)
    attention = "eager" if family == "gemma2" else "sdpa"  # sdpa has no soft cap
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for it in model.parameters():
            if it.ndim == 1:  # norms and biases start all alike
                it += 0.2 * torch.randn_like(it)
    return model.eval()


def twins(family="llama", dtype=torch.float32, **settings):
    """The fused model, then the unfused."""
    fused = float_model(family, **settings).to(dtype)
    plain = copy.deepcopy(fused)
    packmul.quantize_model(fused, "q8_0", progress=False)
    packmul.quantize_model(plain, "q8_0", fuse=False, progress=False)
    return fused, plain


def tokens(batch=1, length=20, seed=0):
    return torch.randint(1, 128, (batch, length), generator=torch.Generator().manual_seed(seed))


def cache_of(output):
    return next(it for it in output.values() if isinstance(it, transformers.Cache))


def with_cache(cache):
    is_renamed = "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__
    return {"cache" if is_renamed else "past_key_values": cache}


def assert_same(ours, theirs, bound=1e-4):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).abs().max() <= bound * max(1, theirs.abs().max())


@torch.no_grad()
def continued(fused, plain, texts):
    """The logits of some more tokens: from steps that the texts share, and for each text alone."""
    more = tokens(len(texts), 8).clamp(max=126)
    caches = [transformers.DynamicCache(config=fused.config) for _ in texts]
    for text, cache in zip(texts, caches, strict=True):
        Steps(fused, [cache]).read(text)
    steps, ours = Steps(fused, caches), []
    for column in more.T:
        steps.prepare(may_have_changed=False)
        steps.run(column.tolist())
        ours.append(steps.logits(0, len(texts)))
    whole = (torch.tensor([a + b]) for a, b in zip(texts, more.tolist(), strict=True))
    return torch.stack(ours, 1), torch.cat([plain(it).logits[:, -8:] for it in whole])


@contextlib.contextmanager
def program_runs():
    """Gathers the layers and the tokens of each run of a program."""
    runs, original = [], Stretch.run

    def run(self, x, *rest):
        runs.append((list(self.caches), x.shape[1]))
        return original(self, x, *rest)

    Stretch.run = run
    try:
        yield runs
    finally:
        Stretch.run = original


class OperatorNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **kwargs or {})
