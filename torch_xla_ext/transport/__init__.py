"""Moves tensors between ranks, on the device (HLO) or on the host (Gloo)."""
