"""Has the real TPU compiler judge our programs, on a machine with no TPU."""
