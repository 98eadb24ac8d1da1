"""Turns a Hugging Face model, a safetensors file or a GGUF into a quantized GGUF."""
