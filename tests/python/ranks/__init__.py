"""Checks that every rank of a launch runs: `torchrun -m ranks FOLDER NAME...`."""
