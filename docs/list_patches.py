"""Print docs/patches.md from the list of patches. `make docs` runs this."""

import os

os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")

import torch_xla_ext.accelerate
import torch_xla_ext.lightning  # noqa: F401
from torch_xla_ext.device import when as device_moments
from torch_xla_ext.integrations.autoload import declare_for_groups
from torch_xla_ext.patching.registry import PATCHES, SUPPORTED, Moment

INTRODUCTION = """\
# What xlax changes in other packages

A process group cannot reach everything that a distributed program calls, so xlax also patches some
functions of other packages. This page lists them all, by the moment at which they are installed.
`make docs` writes it from the list in the code.

The patches to torch and torch_xla act only on XLA tensors and in xlax jobs, or give back what
importing torch_xla took away. [Corrections](corrections.md) sums up those that change a value.
Those that come with `torch_xla_ext.accelerate` are installed only where accelerate runs on XLA, so
`USE_TORCH_XLA=0` turns them off. The patches to `lightning` are also made to its separate packages,
`pytorch_lightning` and `lightning_fabric`, each when the program imports it.

Each patch first checks that its target has the expected form, and raises `ImportError` if it does
not. For accelerate, safetensors and the libraries built on them, that error comes only when a
program uses the feature that needs the patch. The forms were checked against {versions}."""

TWINS = ("lightning_fabric", "pytorch_lightning")


def main():
    declare_for_groups()
    moments = [*vars(device_moments).values(), *dict.fromkeys(patch.when for patch in PATCHES)]
    print(INTRODUCTION.format(versions=", ".join(map(" ".join, SUPPORTED.items()))))
    for when in dict.fromkeys(each for each in moments if isinstance(each, Moment)):
        targets_by_reason = {}
        for patch in sorted(PATCHES, key=lambda patch: patch.target):
            if patch.when is when and not patch.target.startswith(TWINS):
                targets_by_reason.setdefault(patch.why, []).append(patch.target.replace(":", "."))
        if not targets_by_reason:
            continue
        print(f"\n## {when.description}\n\n| Target | What the patch does, and why |\n|---|---|")
        for why, targets in targets_by_reason.items():
            names = [f"`{target.removesuffix('.default')}`" for target in targets]
            print(f"| {'<br>'.join(names)} | {why}. |")


if __name__ == "__main__":
    main()
