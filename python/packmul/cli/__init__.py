"""The `packmul` command. Its modules import torch only once a command runs."""
