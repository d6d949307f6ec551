"""Keeps the ranks' copies of a model equal without wrapping it: moves, copies and averages."""
