"""transformers' models and its Trainer. No module here imports transformers."""

from torch_xla_ext.patching.registry import supports

supports("4.57 and 5.27", "transformers")


def install() -> None:
    """For Trainer, which needs accelerate's patches too. Those for models come with torch_xla."""
    from torch_xla_ext.integrations.accelerate import when
    from torch_xla_ext.integrations.transformers import (  # noqa: F401
        checkpoints,
        evaluation,
        placement,
        seeds,
        trainer,
    )

    when.ACCELERATE.install()
