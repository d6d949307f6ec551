"""The parts of `xlax bench`: what the ranks run, and how the figures are shown."""
