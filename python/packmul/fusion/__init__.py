"""Runs a model's layers in the core, as programs that are built from its modules."""

#: Settings that make a model return more than its last hidden state.
OUTPUT_FLAGS = "output_attentions", "output_hidden_states", "output_router_logits"
