"""Makes `xla` a device type like `cuda`. Importing these modules does not import torch_xla."""
