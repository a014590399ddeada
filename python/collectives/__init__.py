"""Fast, checked collective communication. `import collectives.torch` adds it to torch.distributed."""
