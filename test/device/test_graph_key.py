"""Graphs with one key have one program. Otherwise the second would run the first one's."""

import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness import compiles, on_ranks, on_shared_ranks, python, same

alone = on_shared_ranks(1, backend=None)


class Programs:
    """Remembers the HLO of each key. It compiles nothing."""

    def __init__(self):
        self.seen = {}

    def clash(self, tensors, label):
        """The label of an earlier graph with this key and another program."""
        tensors = [x for x in tensors if torch_xla._XLAC._check_tensor_need_materialization([x])[0]]
        if not tensors:
            return None
        text = re.sub(r"IrToHlo\S*", "", torch_xla._XLAC._get_xla_tensors_hlo(tensors))
        first = self.seen.setdefault(torch_xla._XLAC._get_graph_hash(tensors), (text, label))
        return first[1] if first[0] != text else None


def expression(draw, values):
    values = list(values)
    for _ in range(draw.choice([2, 3, 4])):
        operator = draw.choice([torch.sub, torch.div, torch.mul])
        pair = draw.sample([values[-1], draw.choice(values)], 2)
        values.append(operator(*pair))
    return [values[-1], *draw.sample(values[2:-1], draw.choice([0, 1]))]


@pytest.mark.quick
@alone
def test_random_expressions_with_one_key_have_one_program(rank, world):
    draw, programs = random.Random(0), Programs()
    inputs = [torch.ones(3).to("xla") for _ in range(2)]
    assert not [n for n in range(2000) if programs.clash(expression(draw, inputs), str(n))]
    assert len(programs.seen) < 1800  # Many keys came again.


@pytest.mark.quick
@pytest.mark.parametrize("how", ["read", "sync", "compile"])
@alone
def test_two_shares_of_one_total(rank, world, how):
    right, wrong = torch.tensor([15.0]).to("xla"), torch.tensor([5.0]).to("xla")
    for share, expected in [(lambda a, b: a / (a + b), 0.75), (lambda a, b: b / (a + b), 0.25)]:
        result = (torch.compile(share, backend="openxla") if how == "compile" else share)(
            right, wrong
        )
        if how == "sync":
            torch_xla.sync()
        same(result, [expected])


@pytest.mark.quick
@alone
def test_a_steady_step_compiles_nothing(rank, world):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8).to("xla")
    optimizer, counts = torch.optim.Adam(layer.parameters()), []
    for _ in range(5):
        layer(torch.randn(3, 2, 8).to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[1] == counts[-1]


def grown(x, growth):
    scale, steps = x[0, 0, 0, 1] + 0, torch.zeros((), dtype=torch.int32, device=x.device)
    return torch._amp_update_scale_(scale, steps, x[0, 0, 0, 0] * 0, growth, 0.5, 1)


def first_two(x):
    return torch.tensor([1, 0]).to(x.device)


# Each is called with both values, on one input.
ARGUMENTS = {
    "index_add": (lambda x, dim: x.index_add(dim, first_two(x), x), 2, 3),
    "index_copy": (lambda x, dim: x.index_copy(dim, first_two(x), x), 2, 3),
    "celu": (lambda x, alpha: F.celu(-x / 50, alpha), 2.0, 3.0),
    "celu_": (lambda x, alpha: F.celu(-x / 50, alpha, inplace=True), 2.0, 3.0),
    "pixel_shuffle": (F.pixel_shuffle, 2, 4),
    "avg_pool2d": (lambda x, n: F.avg_pool2d(x, 2, divisor_override=n), 2, 3),
    "avg_pool3d": (lambda x, n: F.avg_pool3d(x, 2, divisor_override=n), 2, 3),
    "_amp_update_scale_": (grown, 2.0, 4.0),
    "exponential_": (lambda x, n: x.new_empty(n).exponential_().flip(0) >= 0, 2, 3),
    "bernoulli_": (lambda x, n: x.new_empty(n).bernoulli_(x[0, 0, 0, 1]).flip(0), 2, 3),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", ARGUMENTS)
@alone
def test_an_operator_keeps_its_arguments_apart(rank, world, name):
    call, *values = ARGUMENTS[name]
    x = torch.arange(64.0).view(1, 16, 2, 2)
    for value in values:
        torch.testing.assert_close(call(x.to("xla"), value).cpu(), call(x, value))


@on_ranks(1, backend=None)
def test_the_matmul_precision_and_custom_calls_are_part_of_the_key(rank, world):
    x, programs = torch.ones(2, 2).to("xla"), Programs()
    for precision in ("default", "highest"):
        torch_xla._XLAC._xla_set_mat_mul_precision(precision)
        assert not programs.clash([x @ x], precision)
    for config in "ab":
        shapes, dtypes = [[2, 2]], [torch.float32]
        results = torch_xla._XLAC._xla_custom_call([x], "f", shapes, dtypes, False, config, 1, {})
        assert not programs.clash(results, config)
    for axis in (0, 1):
        y = torch_xla._XLAC._xla_quantize_tensor(
            x, [2.0, 3.0], [0, 0], -128, 127, "torch.int8", axis
        )
        assert not programs.clash([y], str(axis))
    assert len(programs.seen) == 6


def variants(sample):
    """The sample, and the same with one number or flag changed."""
    leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    yield leaves, tree
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, int | float):
            for other in [not leaf] if isinstance(leaf, bool) else [leaf + 1, leaf - 1]:
                yield [*leaves[:index], other, *leaves[index + 1 :]], tree


def traced(op, leaves, tree, device):
    """The results and the gradients."""
    leaves = [
        x.detach().clone().to(device).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in leaves
    ]
    args, kwargs = tree_unflatten(leaves, tree)
    results = op(*args, **{k: device if k == "device" else v for k, v in kwargs.items()})
    results = [x for x in tree_flatten(results)[0] if torch.is_tensor(x)]
    if graded := [x.sum() for x in results if x.requires_grad and x.is_floating_point()]:
        inputs = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
        results += torch.autograd.grad(graded, inputs, allow_unused=True)
    return [x.detach() for x in results if x is not None and x.device.type == device]


PARTS = 8


@pytest.mark.parametrize(
    ("part", "parts"),
    [(0, 40), *(pytest.param(part, PARTS, marks=pytest.mark.slow) for part in range(PARTS))],
)
@on_ranks(1, backend=None, deadline=1500)
def test_operator_samples_with_one_key_have_one_program(rank, world, part, parts):
    from torch.testing._internal.common_methods_invocations import op_db

    programs, clashes = Programs(), {}
    torch.ones(1).to("xla")  # Autograd counts the devices at its first backward pass.
    torch_xla._XLAC._set_allow_execution(False)  # An operator that reads its input then raises.
    for op in op_db[part::parts]:
        # On the CPU, these two crash in evaluation mode if they have no running statistics.
        if "native_batch_norm" in op.name or torch.float32 not in op.supported_dtypes("cpu"):
            continue
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
        for sample in itertools.islice(samples, 12):
            for leaves, tree in variants(sample):
                if any(torch.is_tensor(x) and not 0 < x.numel() < 5000 for x in leaves):
                    continue
                label = str([x.shape if torch.is_tensor(x) else x for x in leaves])
                try:
                    traced(op, leaves, tree, "cpu")
                    earlier = programs.clash(traced(op, leaves, tree, "xla"), label)
                except Exception:  # The changed argument is invalid, or the operator is not lazy.
                    continue
                if earlier:
                    clashes.setdefault(op.full_name, (earlier, label))
    assert clashes == {}
    assert len(programs.seen) > 2000 // parts


@pytest.mark.parametrize(
    "imports",
    [
        "torch_xla",
        *(
            pytest.param(imports, marks=pytest.mark.slow)
            for imports in [
                "torch, torch_xla",
                "torch, _XLAC, torch_xla",
                "torch_xla_ext, torch_xla",
                "torch_xla_ext.backend.lifecycle",
                "torch_xla_ext.accelerate",
                "torch_xla_ext.lightning",
                "torch_xla_ext.transport.device",
                "torch_xla_ext.backend.arguments",
                "torch_xla_ext.schedule.rank",
                "torch_xla_ext; torch_xla_ext.ShardedDeviceLoader",
                "torch; torch.xla.manual_seed(1)",
                "torch; torch.distributed.init_process_group('xlax')",
            ]
        ),
        "torch_xla_ext; torch_xla_ext.fused",
    ],
)
def test_any_order_of_imports_corrects_the_key(imports):
    program = (
        f"import {imports}\n"
        "import torch\n"
        "a, b = torch.tensor([6.0]).to('xla'), torch.tensor([2.0]).to('xla')\n"
        "print([((a - b) / x * 3).item() for x in (a, b)])\n"
        "from torch_xla_ext.patching.registry import PATCHES\n"
        "from torch_xla_ext.device.when import IMPORT_TORCH_XLA\n"
        "assert all(p.installed for p in PATCHES if p.when is IMPORT_TORCH_XLA)"
    )
    assert python("-c", program, env={"PJRT_DEVICE": "CPU"}).stdout == "[2.0, 6.0]\n"


@on_ranks(2, backend=None)
def test_a_job_refuses_to_start_if_the_keys_do_not_differ(rank, world):
    from torch_xla_ext._compat import xla

    xla.graph_hash = lambda tensors: b"one key"
    with pytest.raises(RuntimeError, match="cannot correct this build of torch_xla"):
        torch.distributed.init_process_group("xlax")
