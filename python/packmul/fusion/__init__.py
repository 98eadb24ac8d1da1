"""Runs a language model's layers in the core, as programs that are built from its modules."""

#: The attribute of a decoder that says whether it is fused. It is a bool, or holds its programs.
MARK = "_packmul_fused"
