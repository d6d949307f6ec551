"""Makes `xla` behave as `cuda` does: `torch.xla`, and the corrections to torch_xla."""
