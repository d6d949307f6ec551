"""The moments at which the patches for accelerate and `Trainer` are installed."""

from torch_xla_ext.patching.registry import Moment

ACCELERATE = Moment("On `import torch_xla_ext.accelerate`", tolerant=True)
FIRST_MODEL = Moment("When accelerate first prepares a model on several ranks")
# Not when transformers.trainer is imported: that may be what imports accelerate, and so this.
TRAINER = Moment("When a `Trainer` is first made", tolerant=True)
