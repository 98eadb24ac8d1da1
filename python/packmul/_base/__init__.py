"""What all other parts share. Only `tensors` imports PyTorch."""
