"""Aliases for the private names of torch and torch_xla 2.9. Nothing here decides or patches."""
