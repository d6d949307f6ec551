"""`xlax status`."""
