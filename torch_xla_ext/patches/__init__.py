"""Every change that xlax makes to another package. `registry.py` holds the list."""
