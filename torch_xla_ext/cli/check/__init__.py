"""The parts of `xlax check`: the cases, the processes that run them, and the report."""
