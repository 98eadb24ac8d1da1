"""Lets `torch.distributed` shard, gather and save quantized weights. It has no public names."""
