"""Other tools' quantized checkpoints, a file for each scheme. Only `reading` imports PyTorch."""
