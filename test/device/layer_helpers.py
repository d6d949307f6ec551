"""Presents PyTorch's module and optimizer samples, and compiled operators, to the operator sweep.

python test/device/layer_helpers.py operators|modules|optimizers|compiled [PATTERN]
                                    [--dtypes float32,bfloat16] [--samples N] [--errors]
"""

import argparse
import collections
import copy
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch_xla
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

import opinfo_helpers
from opinfo_helpers import HALVES, tensors

LAYER_OPERATORS = (
    r"nn\.functional\..*|.*batch_norm.*|native_layer_norm|_upsample.*|grid_sampler.*|max_pool.*"
    r"|_?(log_)?softmax.*|native_dropout.*"
)
# The second and third results serve the backward pass. They are float32 on CUDA and on XLA, and
# have the input's dtype on the CPU.
SAVES_STATISTICS = r"native_layer_norm|.*native_batch_norm.*"
# A sample of the modules is what the sweep takes an operator's sample to be.
Sample = collections.namedtuple("Sample", "input args kwargs broadcasts_input", defaults=[False])


@dataclasses.dataclass
class Subject:
    """As much of an `OpInfo` as the sweep asks for. A sample's first argument is its function."""

    name: str
    samples: Callable
    supports_autograd: bool = True
    inplace_variant, supports_out, is_chain = None, False, True

    @property
    def full_name(self):
        return self.name

    def supported_backward_dtypes(self, device):
        return opinfo_helpers.DTYPES

    def sample_inputs(self, device, dtype, requires_grad):
        return self.samples(dtype)

    def __call__(self, function, *args, **kwargs):
        return function(*args, **kwargs)


def _calling(op, function):
    changed = copy.copy(op)
    changed.op, changed.inplace_variant, changed.supports_out = function, None, False
    return changed


def operators(pattern=LAYER_OPERATORS, dtypes=opinfo_helpers.DTYPES):
    def judged(op, dtype):
        if dtype in HALVES and re.fullmatch(SAVES_STATISTICS, op.name):
            return _calling(op, lambda *args, **kwargs: op(*args, **kwargs)[0])
        return op

    return [(judged(op, dtype), dtype) for op, dtype in opinfo_helpers.select([pattern], dtypes)]


def _forward(module, packed, state, *args, **kwargs):
    if packed:
        args = packed._replace(data=args[0]), *args[1:]
    result = torch.func.functional_call(module, state, args, kwargs)
    return (result[0].data, *result[1:]) if packed else result


def _module_samples(info, training, dtype):
    for given in info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=training
    ):
        if not given.forward_input:
            continue
        settings, (args, kwargs) = given.constructor_input, _arguments(given.forward_input)
        module = info.module_cls(*settings.args, **settings.kwargs).to(dtype).train(training)
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            module(*args, **kwargs)
        for part in module.modules():  # The devices draw other masks.
            if isinstance(part, nn.Dropout):
                part.p = 0
            if isinstance(part, nn.MultiheadAttention | nn.RNNBase):
                part.dropout = 0.0
        if packed := args and isinstance(args[0], PackedSequence) and args[0]:
            args = packed.data, *args[1:]
        state = dict([*module.named_parameters(), *module.named_buffers()])
        yield Sample(functools.partial(_forward, module, packed), (state, *args), kwargs)


def _arguments(call):
    return call.args, call.kwargs


def modules(pattern=".*", dtypes=(torch.float32,)):
    """Outputs, gradients and buffers, in both modes where they differ."""
    from torch.testing._internal.common_modules import module_db

    return [
        (Subject(f"{info.name} {mode}", functools.partial(_module_samples, info, train)), dtype)
        for info in module_db
        if re.fullmatch(pattern, info.name)
        for mode, train in [("train", True), ("eval", False)][: 1 + info.train_and_eval_differ]
        for dtype in dtypes
    ]


def _optimize(kind, starts, **settings):
    """Three steps on a quartic. The changes and the state, in thousandths."""
    parameters = [nn.Parameter(start.clone()) for start in starts]
    optimizer = kind(parameters, **tree_map_only(torch.Tensor, torch.Tensor.cpu, settings))

    def closure():
        optimizer.zero_grad()
        loss = sum(((each - 0.5) ** 4 + each * each).sum() for each in parameters) / 16
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        if parameters[0].is_xla:
            torch_xla.sync()
    changes = [each.detach() - start for each, start in zip(parameters, starts, strict=True)]
    state = [dict(sorted(optimizer.state[each].items())) for each in parameters]
    return [1000 * each.cpu() for each in tensors([changes, state])]


def _optimizer_samples(info, dtype):
    for index, given in enumerate(info.optim_inputs_func(device="cpu")):
        settings = dict(given.kwargs)
        if info.optim_cls is torch.optim.LBFGS:
            settings["max_iter"] = 2  # Near the minimum its state is all rounding errors.
        shapes = [(3, 4)] if info.optim_cls.__name__ == "Muon" else [(3, 4), (4,), ()]
        starts = [torch.randn(shape, dtype=dtype) for shape in shapes]
        optimize = functools.partial(_optimize, info.optim_cls)
        yield Sample(optimize, (starts,), settings)
        if "foreach" in info.supported_impls and index % 2:
            yield Sample(optimize, (starts,), settings | {"foreach": True})


def optimizers(pattern=".*", dtypes=(torch.float32,)):
    from torch.testing._internal.common_optimizers import optim_db

    return [
        (Subject(info.name, functools.partial(_optimizer_samples, info), False), dtype)
        for info in optim_db
        if re.fullmatch(pattern, info.name) and not info.only_supports_sparse_grads
        for dtype in dtypes
    ]


def run_compiled(function, *args, **kwargs):
    """On the CPU, which is the reference, the function runs as it is."""
    if not any(each.is_xla for each in tensors((args, kwargs))):
        return function(*args, **kwargs)
    torch.compiler.reset()
    return torch.compile(lambda *a, **k: function(*a, **k), backend="openxla")(*args, **kwargs)


def compiled(pattern, dtypes=(torch.float32,)):
    return [
        (_calling(op, functools.partial(run_compiled, op.op)), dtype)
        for op, dtype in operators(pattern, dtypes)
    ]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=["operators", "modules", "optimizers", "compiled"])
    parser.add_argument("pattern", nargs="?")
    parser.add_argument("--dtypes", default="float32")
    parser.add_argument("--samples", type=int, help="at most this many of each subject and dtype")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--errors", action="store_true", help="also list the samples that raise")
    args = parser.parse_args()
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    pattern = args.pattern or (LAYER_OPERATORS if args.kind in ("operators", "compiled") else ".*")
    jobs = globals()[args.kind](pattern, [getattr(torch, x) for x in args.dtypes.split(",")])
    records = opinfo_helpers.sweep(jobs, args.samples, args.log)
    verdicts = "wrong", "crashes", *["raises"] * args.errors
    print(*opinfo_helpers.report(records, verdicts), sep="\n")
    print(dict(collections.Counter(record["verdict"] for record in records)))
    sys.exit(bool(opinfo_helpers.report(records)))


if __name__ == "__main__":
    main()
