"""transformers models from files in llama.cpp's layout."""
