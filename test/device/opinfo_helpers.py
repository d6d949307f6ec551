"""Runs the samples of PyTorch's `op_db` on XLA and on the CPU, and compares what comes out.

    python test/device/opinfo_helpers.py [PATTERN...] [--skip PATTERN] [--dtypes float32,bool]
                                         [--samples N] [--log FILE]

A pattern is a regular expression for an operator's whole name. The log has one line of JSON for
each sample, and a run with an existing log goes on where that one ended.
"""

import argparse
import collections
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch_xla
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
# Compiling takes most of the time, so samples share a graph, and its machine code is not optimized.
SAMPLES_IN_A_GRAPH = 32
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
JOBS_IN_A_WORKER = 100  # Compiled programs are never freed.
DEADLINE = 600  # Of one graph.

# Of these, only the shapes and dtypes are compared.
NO_ONE_ANSWER = {
    "unset values": r"(new_)?empty.*|resize_|resize_as_",
    "random": r"rand.*|normal.*|bernoulli|multinomial|uniform|cauchy|exponential|geometric"
    r"|log_normal|.*_lowrank|.*dropout.*|.*rrelu|.*fractional_max_pool.d"
    r"|.*scaled_dot_product_attention|.*multi_head_attention_forward",
    "factors are unique only up to signs": r"(linalg\.)?(svd|qr|eigh)",
    "one of several writes to a place wins": r".*max_unpool.d",
}
# Among equal values these may return any one's index, so their samples must have no equal values.
ANY_OF_EQUALS = r"sort|argsort|topk|kthvalue"
# These get no NaN and no infinities.
ONLY_FINITE_VALUES = {
    "LAPACK defines no result": r"linalg\..*|lu.*|svd.*|pca_lowrank|qr|cholesky.*|pinverse"
    r"|triangular_solve",
    "no integer stands for them": r"byte|char|short|int|long",
    "the CPU's own `mean` and `norm` give other results": r"(var|std)_mean|cdist|native_layer_norm",
    "NaN or an infinity, by the order of operations": r"lerp|.*interpolate",
    "a window with NaN has no derivative": r"max_pool2d_with_indices_backward",
}


def _is_in(table, op):
    return any(re.fullmatch(names, op.name) for names in table.values())


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(function, arguments, device, widen=False):
    """The results of `function(*args, **kwargs)`, its inputs afterwards, and their gradients."""

    def move(x):
        if isinstance(x, torch.dtype) and widen and x in HALVES:
            return torch.float32
        if not isinstance(x, torch.Tensor):
            return x
        moved = x.detach().to(move(x.dtype), copy=True).to(device)
        return moved.requires_grad_(x.requires_grad)

    args, kwargs = given = tree_map(move, arguments)
    results = function(*args, **{k: device if k == "device" else v for k, v in kwargs.items()})
    numbers = [torch.tensor(x) for x in tree_leaves(results) if isinstance(x, int | float)]
    results, gradients = tensors(results), []
    leaves = [x for x in tensors(given) if x.requires_grad]
    if graded := [x for x in results if x.requires_grad and x.is_floating_point()]:
        # These weights are exact in every dtype.
        weights = [(torch.arange(x.numel()) % 7 + 5).reshape(x.shape) / 8 for x in graded]
        weights = [w.to(x.dtype).to(x.device) for w, x in zip(weights, graded, strict=True)]
        gradients = torch.autograd.grad(graded, leaves, weights, allow_unused=True)
        gradients = [
            torch.zeros(x.shape, dtype=x.dtype) if gradient is None else gradient
            for x, gradient in zip(leaves, gradients, strict=True)
        ]
    parts = {"result": results + numbers, "input": tensors(given), "gradient": gradients}
    return tree_map_only(torch.Tensor, torch.Tensor.detach, parts)


def _fault(got, expected, exact, typical_of):
    """Why `got` is not `expected`. For half precision, `exact` is the CPU's float32 value."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    if got.is_floating_point() or got.is_complex():
        wide = torch.complex128 if got.is_complex() else torch.float64
        got, expected, dtype = got.to(wide), expected.to(wide), got.dtype
        right = torch.isclose(got, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
        if exact is not None and exact.shape == got.shape and not right.all():
            # A few roundings of a typical element, beyond twice the CPU's own worst error.
            exact = exact.to(wide)
            eps = torch.finfo(dtype if dtype in HALVES else torch.float16).eps
            own, typical = ((x.abs().nan_to_num(0, 0)) for x in (expected - exact, exact))
            atol = 2 * own.max() + 4 * eps * typical_of(typical)
            right |= torch.isclose(got, exact, rtol=4 * eps, atol=atol.item(), equal_nan=True)
    else:
        right = got == expected
    if right.all():
        return None
    got, expected = got[~right], expected[~right]
    return f"{len(got)} of {right.numel()} differ: {got[:3].tolist()}, not {expected[:3].tolist()}"


def difference(got, expected, exact=None, values=True, typical_of=torch.mean):
    """The first difference between two outcomes, or None."""
    for part, references in expected.items():
        if len(got[part]) != len(references):
            return f"{len(got[part])} {part}s, not {len(references)}"
        for index, reference in enumerate(references):
            actual = got[part][index].cpu()
            if not values:
                actual, reference = torch.zeros_like(actual), torch.zeros_like(reference)
            elif part == "gradient" and not reference.isfinite().all():
                continue  # There is no derivative at this point.
            if fault := _fault(actual, reference, exact and exact[part][index], typical_of):
                return f"{part} {index}: {fault}"
    return None


def _describe(arguments):
    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    return " ".join(str(tree_map(brief, arguments)).replace("'", "").split())


def _has_one_answer(op, sample):
    if any(x.layout != torch.strided for x in tensors((sample.input, sample.args))):
        return False  # XLA has no sparse tensors.
    if re.fullmatch(ANY_OF_EQUALS, op.name) and not sample.kwargs.get("stable"):
        return sample.input.unique().numel() == sample.input.numel()
    if re.fullmatch("fmod|remainder", op.name) and sample.input.is_floating_point():
        return (sample.input / sample.args[0]).isfinite().all()  # Else the CPU's kernels differ.
    return True


def _with_out(op):
    def call(*args, **kwargs):
        out = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
        op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
        return out

    return call


def _harder(op, dtype, arguments):
    """The same call with what PyTorch's samples lack: NaN, infinities and a second dtype."""
    (x, *rest), kwargs = arguments
    if not isinstance(x, torch.Tensor) or _is_in(ONLY_FINITE_VALUES, op):
        return
    if dtype == x.dtype == torch.float32 and x.numel() > 2:
        places = torch.arange(x.numel()).reshape(x.shape)
        yield "with NaN", ((x.where(places != 1, -torch.nan), *rest), kwargs)
        infinities = x.where(places != 1, torch.inf).where(places != 2, -torch.inf)
        yield "with infinities", ((infinities, *rest), kwargs)
        if not re.fullmatch(ANY_OF_EQUALS, op.name):
            yield "of -inf", ((torch.full_like(x, -torch.inf), *rest), kwargs)
    elif like := [i for i, y in enumerate(rest) if getattr(y, "dtype", None) == dtype]:
        rest[like[-1]] = rest[like[-1]].to(torch.int64 if dtype == torch.bool else torch.float32)
        yield "with two dtypes", ((x, *rest), kwargs)


def _calls(op, dtype, count):
    """{label: (function, arguments)}: the samples, and a few variants of one of them."""
    torch.manual_seed(0)
    graded = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", dtype, requires_grad=graded and dtype.is_floating_point)
    samples = [(index, s) for index, s in enumerate(samples) if _has_one_answer(op, s)]
    if count and len(samples) > count:
        samples = [samples[(2 * i + 1) * len(samples) // (2 * count)] for i in range(count)]
    calls = {str(index): (op, ((s.input, *s.args), s.kwargs)) for index, s in samples}
    whole = [(index, s) for index, s in samples if not s.broadcasts_input]
    if whole := [index for index, s in whole if sum(map(torch.numel, tensors(s.input))) > 2]:
        label = str(whole[len(whole) // 2])
        plain = tree_map_only(torch.Tensor, torch.Tensor.detach, calls[label][1])
        if op.inplace_variant and (dtype.is_floating_point or not op.promotes_int_to_float):
            calls[f"{label} in place"] = op.inplace_variant, plain
        if op.supports_out:
            calls[f"{label} out="] = _with_out(op), plain
        calls |= {f"{label} {how}": (op, given) for how, given in _harder(op, dtype, plain)}
    return calls


def _judge(op, dtype, calls, announce):
    """Yields (label, verdict, detail). The calls share a graph, unless that one fails."""
    values = not _is_in(NO_ONE_ANSWER, op)
    # In a module, one operator's rounding of a large value is an error in the next one's small one.
    typical_of = torch.max if getattr(op, "is_chain", False) else torch.mean
    traced = {}
    for label, (function, arguments) in calls.items():
        announce([label])
        try:
            # On some processors, oneDNN's GELU of an infinity is NaN, where torch's own is right.
            with torch.backends.mkldnn.flags(enabled=not op.name.endswith("gelu")):
                expected = outcome(function, arguments, "cpu")
            exact = outcome(function, arguments, "cpu", widen=True) if dtype in HALVES else None
        except Exception:
            yield label, "untried", "the CPU refuses it"
            continue
        try:
            traced[label] = outcome(function, arguments, "xla"), expected, exact
        except Exception as error:
            yield label, "raises", " ".join(str(error).split())[:300]
    announce(list(traced))
    try:
        torch_xla.sync(wait=True)
        faults = {label: difference(*traced[label], values, typical_of) for label in traced}
    except Exception as error:
        labels, message = list(traced), " ".join(str(error).split())[:300]
        traced.clear()
        torch_xla._XLAC._clear_pending_irs("xla:0")
        for label in labels:
            if len(labels) == 1:
                yield label, "raises", message
            else:
                yield from _judge(op, dtype, {label: calls[label]}, announce)
    else:
        for label, fault in faults.items():
            yield label, "wrong" if fault else "right", fault or ""


def _work(jobs, count, records, log):
    """Judge what the records do not hold yet. A "trying" record tells the parent what crashed."""
    warnings.simplefilter("ignore")
    os.environ["XLA_FLAGS"] = f"{QUICK_COMPILES} {os.environ.get('XLA_FLAGS', '')}"
    torch.ones(1).to("xla").cpu()  # Autograd counts the devices at its first backward pass.
    for op, dtype in jobs:
        job, start = _name(op, dtype), time.process_time()
        earlier = [record for record in records if record["job"] == job]
        done = {record.get("sample") for record in earlier}
        size = 1 if any("split" in record for record in earlier) else SAMPLES_IN_A_GRAPH

        def announce(labels, job=job):
            signal.alarm(DEADLINE)
            _append(log, job=job, trying=labels)

        calls = [call for call in _calls(op, dtype, count).items() if call[0] not in done]
        for first in range(0, len(calls), size):
            batch = dict(calls[first : first + size])
            for label, verdict, detail in _judge(op, dtype, batch, announce):
                given = _describe(batch[label][1])[:200]
                _append(log, job=job, sample=label, verdict=verdict, detail=detail, given=given)
        _append(log, job=job, seconds=round(time.process_time() - start, 2))


def _name(op, dtype):
    return f"{op.full_name} {str(dtype)[6:]}"


def _append(log, **record):
    with log.open("a") as file:
        print(json.dumps(record), file=file)


def _read(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def select(patterns=(".*",), dtypes=DTYPES, skip=""):
    """The (operator, dtype) pairs that the CPU has, for the names that match."""
    from torch.testing._internal.common_methods_invocations import op_db  # It takes seconds.

    return [
        (op, dtype)
        for op in op_db
        if re.fullmatch("|".join(patterns), op.full_name) and not re.fullmatch(skip, op.full_name)
        for dtype in dtypes
        if dtype in op.supported_dtypes("cpu")
    ]


def sweep(jobs, count=None, log=None):
    """Judge up to `count` samples of each job in forked workers. Returns a record for each."""
    if log is None:
        with tempfile.TemporaryDirectory() as folder:
            return sweep(jobs, count, Path(folder) / "log")
    log.touch()
    while True:
        records = _read(log)
        ended = {record["job"] for record in records if "seconds" in record}
        if not (todo := [job for job in jobs if _name(*job) not in ended]):
            return [record for record in records if "verdict" in record]
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                _work(todo[:JOBS_IN_A_WORKER], count, records, log)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if status := os.waitpid(pid, 0)[1]:
            tried = [record for record in _read(log)[len(records) :] if "trying" in record]
            if not tried or os.WIFEXITED(status):
                raise RuntimeError("the sweep's worker failed outside of any sample")
            job, labels = tried[-1]["job"], tried[-1]["trying"]
            if len(labels) == 1:
                detail = signal.strsignal(os.WTERMSIG(status))
                _append(log, job=job, sample=labels[0], verdict="crashes", detail=detail, given="")
            else:
                _append(log, job=job, split=True)


def report(records, verdicts=("wrong", "crashes")):
    """One line for each job and verdict, with its first sample."""
    groups = collections.defaultdict(list)
    for record in records:
        if record["verdict"] in verdicts:
            groups[record["job"], record["verdict"]].append(record)
    return [
        f"{job}: {verdict} x{len(group)}, as sample {group[0]['sample']} {group[0]['given']}: "
        f"{group[0]['detail']}"
        for (job, verdict), group in groups.items()
    ]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("patterns", nargs="*", default=[".*"])
    parser.add_argument("--skip", default="", help="a pattern of operators to leave out")
    parser.add_argument("--dtypes", default=",".join(str(dtype)[6:] for dtype in DTYPES))
    parser.add_argument("--samples", type=int, help="at most this many of each operator and dtype")
    parser.add_argument("--log", type=Path)
    parser.add_argument("--errors", action="store_true", help="also list the samples that raise")
    args = parser.parse_args()
    os.environ.setdefault("PJRT_DEVICE", "MULTICPU")
    dtypes = [getattr(torch, name) for name in args.dtypes.split(",")]
    records = sweep(select(args.patterns, dtypes, args.skip), args.samples, args.log)
    print(*report(records, ("wrong", "crashes", *["raises"] * args.errors)), sep="\n")
    print(dict(collections.Counter(record["verdict"] for record in records)))
    sys.exit(bool(report(records)))


if __name__ == "__main__":
    main()
