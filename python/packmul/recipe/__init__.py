"""The format that each matrix of a model gets, in memory and in a file. It needs no PyTorch."""
