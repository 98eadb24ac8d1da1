"""Gives any module the tensors of a file."""
