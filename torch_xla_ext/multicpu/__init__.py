"""PJRT_DEVICE=MULTICPU: XLA:CPU replicas in several processes, joined by XLA's Gloo collectives."""
