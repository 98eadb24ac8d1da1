"""llama.cpp as the judge of converted files, and tiny models and tokenizers to give it."""

import ctypes
import io
from contextlib import closing, contextmanager
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from llama_cpp._internals import LlamaModel
from tokenizers import pre_tokenizers

TEXTS = [
    "Hello world",
    "The value isn't 1234567, it's 3.14159! I'LL say: 007 or   42.",
    "def f(x):\n\n    return x  +\t1  # camelCaseName/HTTPServer\r\n\n\n",
    "naïve café, 你好世界 привет 🦙🦙",
    "trailing spaces   ",
]
CORPUS = [*topics["specialnames"].splitlines()[:400], *TEXTS * 20]
#: How Llama's SentencePiece model was trained.
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
SIZES = {
    "vocab_size": 640,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


@llama_cpp.llama_log_callback
def _log(level, text, user_data):
    """llama-cpp-python's own fails on a line that is cut inside a character."""
    print(text.decode(errors="replace"), end="")


llama_cpp.llama_log_set(_log, None)


def save_model(folder, config, model_class=transformers.AutoModelForCausalLM, **options):
    """Every parameter is random and large enough that a misplaced one shows in the logits."""
    torch.manual_seed(0)
    model = model_class.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    model.half().float().save_pretrained(folder, **options)
    return model


def save_llama(folder, **sizes):
    return save_model(folder, transformers.LlamaConfig(**SIZES | sizes))


def byte_level_tokenizer(splits=(), *, use_regex=False, ignore_merges=False):
    """Trained on unsplit text, so that its merges cross every boundary that a rule may draw."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>"],
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def train_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **options
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def vocabulary(path):
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    return closing(LlamaModel(path_model=str(path), params=parameters, verbose=False))


def tokenize(model, text):
    return model.tokenize(text.encode(), add_bos=True, special=True)


def stop_tokens(model):
    ids = range(model.n_vocab())
    return {index for index in ids if llama_cpp.llama_vocab_is_eog(model.vocab, index)}


@contextmanager
def _context(path):
    parameters = llama_cpp.llama_model_default_params()
    parameters.use_extra_bufts = False
    model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
    assert model, f"llama.cpp cannot load {path}"
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = 128
    options.n_threads = options.n_threads_batch = 1
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, options)
    assert context
    try:
        yield model, context
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


def _run(step, context, tokens):
    ids = (ctypes.c_int32 * len(tokens))(*tokens)
    batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
    batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
    assert step(context, batch) == 0


def logits(path, tokens, encoder_tokens=None, adapter=None):
    with _context(path) as (model, context):
        if adapter is not None:
            lora = llama_cpp.llama_adapter_lora_init(model, bytes(adapter))
            assert lora, f"llama.cpp cannot load {adapter}"
            loras, scales = (
                (llama_cpp.llama_adapter_lora_p_ctypes * 1)(lora),
                (ctypes.c_float * 1)(1),
            )
            assert llama_cpp.llama_set_adapters_lora(context, loras, 1, scales) == 0
        if encoder_tokens is not None:
            _run(llama_cpp.llama_encode, context, encoder_tokens)
        _run(llama_cpp.llama_decode, context, tokens)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        values = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), size))
        return torch.tensor(values)


def embedding(path, text):
    """Pooled as the file says."""
    options = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    with closing(llama_cpp.Llama(str(path), embedding=True, **options)) as model:
        return torch.tensor(model.embed(text))


def quantize(source, output, file_type, importance=None, *, dry_run=False):
    """What llama-quantize does."""
    llama_cpp.llama_log_set(_log, None)  # the benchmarks set their own for the whole process
    options = llama_cpp.llama_model_quantize_default_params()
    options.dry_run = dry_run
    if importance is not None:
        entry, floats = llama_cpp.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [
            entry(name.encode(), ctypes.cast(values.data_ptr(), floats), values.numel())
            for name, values in importance.items()
        ]
        options.imatrix = (entry * (len(entries) + 1))(*entries)
    options.ftype, options.nthread = file_type, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(options)) == 0
