"""The moments at which the patches to torch and torch_xla are installed."""

from torch_xla_ext.patching.registry import Moment, supports

supports("2.8 and 2.9", "torch", "torch_xla")

IMPORT_TORCH = Moment("On `import torch`")
IMPORT_TORCH_XLA = Moment("On `import torch_xla`")
LOCAL_RANK = Moment("When a process whose local rank is not 0 takes its chip")
# For what a correct program could notice. Under `xlax run` a patch is installed as soon as it is
# declared: on `import torch`, or on `import torch_xla` if device/corrections.py lists its module.
XLAX_JOB = Moment("In an xlax job: from its first group, under `xlax run`, or with an integration")
FIRST_GROUP = Moment("When the first xlax group is made")
THREADS = Moment(
    "When `torch_xla.launch` gives each device of a process a thread, as on TPU v2 and v3"
)
