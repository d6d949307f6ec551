"""Small tools that several layers share. They know nothing of XLA or of collectives."""
