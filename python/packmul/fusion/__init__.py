"""Runs a language model's layers in the core, as programs that are built from its modules."""

#: The attribute of a decoder that says whether it is fused. It is a bool, or holds its programs.
MARK = "_packmul_fused"
#: Settings that make a model return more than its last hidden state.
OUTPUT_FLAGS = "output_attentions", "output_hidden_states", "output_router_logits"
