"""Packed weights in safetensors files. docs/saving.md describes the layout."""
