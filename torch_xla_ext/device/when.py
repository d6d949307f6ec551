"""The moments at which the patches to torch and torch_xla are installed."""

from torch_xla_ext.patching.registry import Moment, supports

supports("2.8 and 2.9", "torch", "torch_xla")

IMPORT_TORCH = Moment("On `import torch`")
IMPORT_TORCH_XLA = Moment("On `import torch_xla`")
LOCAL_RANK = Moment("When a process whose local rank is not 0 takes its chip")
FIRST_GROUP = Moment("When the first xlax group is made")
