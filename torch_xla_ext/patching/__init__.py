"""How a change to another package is declared, checked and installed."""
