"""Packed weights in safetensors files. docs/files.md describes the layout."""
