"""DTensor, for ranks with one XLA device each. These modules continue torch's private classes."""
