"""Aliases for the private names of torch and torch_xla. Nothing here decides or patches."""
