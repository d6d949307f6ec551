"""transformers' models and its Trainer."""

from torch_xla_ext.patching.registry import supports

supports("4.57 and 5.27", "transformers")
