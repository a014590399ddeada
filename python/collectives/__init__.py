"""Fast, checked collective communication. `collectives.torch` is its backend for torch.distributed."""
