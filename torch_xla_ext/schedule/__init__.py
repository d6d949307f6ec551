"""When a program runs: at once and alone, or as part of the traced graph."""
