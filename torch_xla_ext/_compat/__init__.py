"""The one home of the private names of torch (`c10d`) and of torch_xla (`xla`)."""
