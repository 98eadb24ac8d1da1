"""Tiny stand-ins for the models and files that the manual's examples name.

A Hub name is a relative path too, so a folder of that name takes the Hub's place.
"""

import json
import shutil
from pydoc_data.topics import topics

import diffusers
import safetensors.torch
import tokenizers
import torch
import transformers

import packmul
from flux_models import with_original_names
from gguf_models import stored_keys, stored_tensors, write
from tiny_models import ENCODER, FLUX, T5

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWQ_MODEL = "Qwen/Qwen2.5-0.5B-Instruct-AWQ"
FLUX_MODEL = "black-forest-labs/FLUX.1-dev"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH = 256  # one block of a K-quant


def write_all(folder):
    torch.manual_seed(0)
    (folder / "text.txt").write_text(topics["assignment"][:1000], "utf-8")
    _write_chat_model(folder / CHAT_MODEL)
    shutil.copytree(folder / CHAT_MODEL, folder / "my-model")
    packmul.convert(folder / CHAT_MODEL, folder / "model-Q4_K_M.gguf", "q4_k_m", progress=False)
    _write_awq(shutil.copytree(folder / CHAT_MODEL, folder / AWQ_MODEL))
    _write_flux(folder)
    _write_encoder(folder / EMBEDDER, transformers.BertModel)
    _write_encoder(folder / RERANKER, transformers.BertForSequenceClassification)


def _tokenizer():
    """A token for each byte, and one merge, since a GGUF cannot do without."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "<|im_end|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        chat_template="{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}",
    )


def _write_chat_model(folder):
    tokenizer = _tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_encoder(folder, kind):
    tokenizer = _tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 4}
    config = kind.config_class(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_labels=1, **sizes
    )
    kind(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_awq(folder, group_size=128):
    """Replaces the projections with random codes in AWQ's layout, eight to an int32."""
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        layer, (outputs, inputs) = key.removesuffix(".weight"), tensors.pop(key).shape
        groups = inputs // group_size
        for part, rows in (("qweight", inputs), ("qzeros", groups)):
            tensors[f"{layer}.{part}"] = torch.randint(2**31, (rows, outputs // 8)).int()
        tensors[f"{layer}.scales"] = torch.full((groups, outputs), 0.01).half()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def _write_flux(folder):
    transformer = diffusers.FluxTransformer2DModel(**FLUX, guidance_embeds=True)
    clip = transformers.CLIPTextConfig(**ENCODER, vocab_size=8, bos_token_id=0, eos_token_id=7)
    t5 = transformers.T5EncoderModel(transformers.T5Config(**T5, feed_forward_proj="gated-gelu"))
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[32], latent_channels=8),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=_tokenizer(),
        text_encoder_2=t5,
        tokenizer_2=_tokenizer(),
        transformer=transformer,
    ).save_pretrained(folder / FLUX_MODEL)

    published = with_original_names(transformer.state_dict())
    safetensors.torch.save_file(published, folder / "flux1-dev.safetensors")
    write(folder / "flux1-dev-Q4_K_S.gguf", "flux", published)
    encoder = stored_tensors("t5encoder", t5), stored_keys("t5encoder", t5.config)
    write(folder / "t5-v1_1-xxl-encoder-Q5_K_M.gguf", "t5encoder", *encoder)
