"""The cells of examples/tpu_check.ipynb, in order, on MULTICPU."""

import json
import re

import pytest

from harness import ROOT, python

CELLS = json.loads((ROOT / "examples" / "tpu_check.ipynb").read_text())["cells"]


def run_cells(folder, ranks=2, **env):
    """The report. The package is installed already, so pip finds nothing to change."""
    code = []
    for cell in CELLS:
        if cell["cell_type"] == "code":
            code.append("".join(cell["source"]))
        if "parameters" in cell["metadata"].get("tags", []):
            code.append("SOURCE = 'torch-xla-ext'")
            code.append(f"CHECK_OPTIONS = ['-n', {ranks}, '--only', 'world: scatter int64']")
    code.append("assert 'torch_xla' not in sys.modules")  # It would take the TPU from the ranks.
    env |= {"PIP_NO_INDEX": 1, "TMPDIR": folder}
    return python("-c", "\n".join(code), env=env, cwd=folder, deadline=600).stdout.split("```")[-2]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_report_shows_a_check_and_a_fine_tune_that_matches_the_cpu(tmp_path, ranks):
    report = run_cells(tmp_path, ranks, PJRT_DEVICE=None)
    assert f"device: MULTICPU, ranks: {ranks}" in report and "xlax check: ok, {'ok': 1}" in report
    assert "fine-tune: ok" in report and "compiles in the last step: 0" in report
    ours, cpu = ([*map(float, row.split())] for row in re.findall(r"losses on .*: (.*)", report))
    assert ours == pytest.approx(cpu, abs=1e-3) and ours[-1] < ours[0] - 0.05
    assert ours == sorted(ours, reverse=True)


@pytest.mark.slow
def test_the_report_shows_what_went_wrong(tmp_path):
    report = run_cells(tmp_path, PJRT_DEVICE="MISSPELT")
    assert "xlax check: FAILED" in report and "'MISSPELT', which no plugin provides" in report
    assert "fine-tune: FAILED with exit code" in report


def test_it_is_saved_without_outputs():
    assert [cell for cell in CELLS if cell.get("outputs") or cell.get("execution_count")] == []
