"""The adapter between torch.distributed and the layers below."""

NAME = "xlax"
