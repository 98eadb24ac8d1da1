"""Times packmul beside its peers. `packmul bench` and `benchmarks/targets.py` are built on this."""
