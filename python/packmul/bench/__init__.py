"""Times packmul beside its peers, for `packmul bench` and the scripts in `benchmarks`.

A `Grid` is one shape on one `Machine`. It makes each `Weight`, races the contenders that multiply
by it, and gives a `Cell`. A `Table` prints cells. `cpu`, `device`, `sparse` and `training` each
choose the contenders and the columns of one table. `model` does so for a whole language model,
which the `engines` run. `calls` does so for other models, which `encoders` loads as `workloads`.
"""
