"""A random chat model whose tokens are bytes, so that its answers split characters."""

import tokenizers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tiny_models import DECODER

CONTEXT = 1024
END = 256
TEMPLATE = (
    "{% for it in messages %}{{ it.role }}: {{ it.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer():
    vocabulary = {it: i for i, it in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    )


def write_chat_model(folder, kind="Llama", **settings):
    """Only its tokenizer names the end of a turn, which it says only if it is pushed to."""
    torch.manual_seed(0)
    sizes = {"vocab_size": END + 1, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    config = getattr(transformers, f"{kind}Config")(
        **DECODER | sizes | settings, bos_token_id=None, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[END] = 0
    # The tokens of bytes above 127, which would mostly decode alike, become rarer.
    model.lm_head.weight.data[94:188] *= 0.7
    model.lm_head.weight.data[222:END] *= 0.7
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def generated(model, tokenizer, prompt, count, **options):
    """transformers' own answer to a text, or to a list of messages."""
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    tokens = model.generate(**inputs, max_new_tokens=count, eos_token_id=END, **options)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def turn(role, content):
    return {"role": role, "content": content}
