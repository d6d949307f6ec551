"""`xlax run`, and the module that it has every rank load first."""
