"""The sections of `targets.py`. Each measures some targets and yields their tables."""
