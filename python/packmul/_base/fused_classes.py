"""The classes of other libraries that packmul can run fused."""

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
#: For each family: the decoder that attends to an encoder's result, and its layers.
FUSED_SEQ2SEQ = {
    "bart": ("BartDecoder", "BartDecoderLayer"),
    "t5": ("T5Stack", "T5Block"),
    "trocr": ("TrOCRDecoder", "TrOCRDecoderLayer"),
    "whisper": ("WhisperDecoder", "WhisperDecoderLayer"),
}
#: For each family: the module that runs a stack of bidirectional layers, and those layers.
FUSED_ENCODERS = {
    "bart": ("BartEncoder", "BartEncoderLayer"),
    "bert": ("BertModel", "BertLayer"),
    "camembert": ("CamembertModel", "CamembertLayer"),
    "deit": ("DeiTModel", "DeiTLayer"),
    "dinov2": ("Dinov2Encoder", "Dinov2Layer"),
    "distilbert": ("DistilBertModel", "TransformerBlock"),
    "electra": ("ElectraModel", "ElectraLayer"),
    "hubert": ("HubertEncoder", "HubertEncoderLayer"),
    "mpnet": ("MPNetModel", "MPNetLayer"),
    "roberta": ("RobertaModel", "RobertaLayer"),
    "t5": ("T5Stack", "T5Block"),
    "vit": ("ViTModel", "ViTLayer"),
    "wav2vec2": ("Wav2Vec2Encoder", "Wav2Vec2EncoderLayer"),
    "whisper": ("WhisperEncoder", "WhisperEncoderLayer"),
    "xlm_roberta": ("XLMRobertaModel", "XLMRobertaLayer"),
}
#: Modules that are fused one by one, by where their classes are defined.
FUSED_BLOCKS: dict[str, tuple[str, ...]] = {
    "diffusers.models.attention": ("BasicTransformerBlock", "JointTransformerBlock"),
    "diffusers.models.transformers.transformer_flux": (
        "FluxSingleTransformerBlock",
        "FluxTransformerBlock",
    ),
    "transformers.models.resnet.modeling_resnet": ("ResNetModel", "ResNetStage"),
}


def modeling(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"
