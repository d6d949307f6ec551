"""No sample of PyTorch's `op_db` gives a wrong value on XLA, or crashes."""

import collections

import pytest
import torch

import layer_helpers
from opinfo_helpers import difference, report, select, sweep

CORRECTED = {
    "arithmetic": r"eq|ne|lt|le|gt|ge|maximum|minimum|bitwise_(and|or|xor|\w+_shift)|asin|atan2"
    r"|xlogy|where|addcmul|addcdiv|clamp.*|div\..*|floor_divide|remainder|pow|log2|logit"
    r"|nan_to_num|isneginf|abs",
    "reductions": r"sum|mean|prod|cumsum|cumprod|var|std|var_mean|std_mean|linalg.vector_norm"
    r"|norm.inf|logsumexp|count_nonzero|trace",
    "extremes": r"amax|amin|(max|min)\.reduction.*|argmax|argmin|cummax|sort|topk|kthvalue",
    "indexing": r"gather|take|__getitem__|put|scatter(_add|_reduce.amax)?"
    r"|index_(select|put|add|copy|fill)",
    "others": r"diagonal(_scatter)?|as_strided(_copy|_scatter)?|roll|_chunk_cat|baddbmm"
    r"|linalg.(svdvals|inv_ex|slogdet)|linspace|arange",
}
PARTS = 16


@pytest.mark.parametrize("family", CORRECTED)
def test_a_few_samples_of_each_corrected_operator(family):
    jobs = select([CORRECTED[family]], [torch.float32, torch.int64])
    # In float32, unless the operator has only integers.
    jobs = list({op.full_name: (op, dtype) for op, dtype in reversed(jobs)}.values())
    records = sweep(jobs, count=3)
    assert report(records) == []
    assert len({record["job"] for record in records if record["verdict"] == "right"}) == len(jobs)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_all_samples_of_all_operators(part):
    records = sweep(layer_helpers.operators(".*")[part::PARTS])
    assert not (faults := report(records)), "\n".join(faults)
    verdicts = collections.Counter(record["verdict"] for record in records)
    assert verdicts["right"] > 0.9 * len(records), verdicts


def test_half_precision_may_differ_by_rounding_but_not_by_its_accumulator():
    def sums(total):
        return {"result": [total]}

    ones = torch.ones(1000, dtype=torch.bfloat16)
    expected, exact = sums(ones.sum()), sums(ones.float().sum())
    assert difference(sums(ones.sum() + 4), expected, exact) is None
    assert "[256.0], not [1000.0]" in difference(sums(sum(ones)), expected, exact)
    assert "torch.float32[], not torch.bfloat16[]" in difference(exact, expected, exact)
