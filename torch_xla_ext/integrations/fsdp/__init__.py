"""FSDP2 (`fully_shard`) on XLA. These modules continue torch's private classes."""
