"""The classes of transformers that packmul can run fused."""

#: For each family: its decoder, its layers, and the model with a head.
FUSED_CLASSES = {
    "gemma": ("GemmaModel", "GemmaDecoderLayer", "GemmaForCausalLM"),
    "gemma2": ("Gemma2Model", "Gemma2DecoderLayer", "Gemma2ForCausalLM"),
    "gemma3": ("Gemma3TextModel", "Gemma3DecoderLayer", "Gemma3ForCausalLM"),
    "gpt2": ("GPT2Model", "GPT2Block", "GPT2LMHeadModel"),
    "llama": ("LlamaModel", "LlamaDecoderLayer", "LlamaForCausalLM"),
    "mistral": ("MistralModel", "MistralDecoderLayer", "MistralForCausalLM"),
    "mixtral": ("MixtralModel", "MixtralDecoderLayer", "MixtralForCausalLM"),
    "qwen2": ("Qwen2Model", "Qwen2DecoderLayer", "Qwen2ForCausalLM"),
    "qwen2_moe": ("Qwen2MoeModel", "Qwen2MoeDecoderLayer", "Qwen2MoeForCausalLM"),
    "qwen3": ("Qwen3Model", "Qwen3DecoderLayer", "Qwen3ForCausalLM"),
    "qwen3_moe": ("Qwen3MoeModel", "Qwen3MoeDecoderLayer", "Qwen3MoeForCausalLM"),
}
