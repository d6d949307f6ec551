"""The parts of torch.distributed that a ProcessGroup cannot reach."""
