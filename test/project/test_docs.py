"""Every ```python block of the manual runs on 2 ranks. Fragments are marked ```py."""

import importlib
import os
import re
import runpy

import pytest

from harness import ROOT, python, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "upstream" / "README.md"]
OTHER_PAGES = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("upstream/*/PR.md"))]
SLOW = {"multicpu.md": pytest.mark.slow, "accelerate.md": pytest.mark.slow}
BLOCKS = [
    pytest.param(page.name, code, id=f"{page.stem}-{number}", marks=SLOW.get(page.name, ()))
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


@pytest.mark.parametrize(("page", "code"), BLOCKS)
def test_code_block(page, code, tmp_path, capsys):
    (tmp_path / "block.py").write_text(code)
    if "torch_xla.launch(" in code:  # It starts its own ranks.
        python(tmp_path / "block.py")
        return

    def main(rank, world):
        os.chdir(tmp_path)
        if page == "accelerate.md":  # As `xlax run` does.
            importlib.import_module("torch_xla_ext.accelerate")
        runpy.run_path("block.py", run_name="__main__")

    run_ranks(main, backend=None, env={"CPU_NUM_DEVICES": 8 if page == "spmd.md" else 2})
    output = capsys.readouterr().out
    for shown in re.findall(r"^print\(.*\)  # ([\[{].*)", code, re.M):
        assert shown in output


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            prose = re.sub(r"^```.*?^```", "", target.read_text(), flags=re.M | re.S)
            headings = re.findall(r"^#+ (.*)", prose.lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.quick
def test_the_code_names_only_pages_that_exist():
    files = [ROOT / "Makefile"]
    for folder in ("benchmarks", "csrc", "examples", "test", "torch_xla_ext", "upstream"):
        for kind in ("py", "sh", "ipynb", "cpp", "h"):
            files += (ROOT / folder).rglob(f"*.{kind}")
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.slow
def test_the_first_script_learns_and_resumes_to_the_same_weights(tmp_path):
    [code] = [block.values[1] for block in BLOCKS if block.values[0] == "getting-started.md"]
    (tmp_path / "train.py").write_text(code)

    def train(epochs, folder):
        def main(rank, world):
            (tmp_path / folder).mkdir(exist_ok=True)
            os.chdir(tmp_path / folder)
            found = runpy.run_path("../train.py")
            return found["model"][0].weight.tolist(), found["hits"]

        return run_ranks(main, backend=None, env={"EPOCHS": epochs})[0]

    train(1, "stopped")
    weights, hits = train(2, "stopped")
    assert (weights, hits) == train(2, "straight")
    assert len(hits) == 101 and sum(hits) > 90


@pytest.mark.quick
def test_each_feature_that_works_names_its_tests():
    rows = re.findall(r"^\|.*\| Works.*", (ROOT / "docs" / "reference.md").read_text(), re.M)
    assert rows and [row for row in rows if "](../test/" not in row] == []


@pytest.mark.quick
def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    names = {page.name for page in PAGES[1:-1]}
    assert [name for name in names if f"docs/{name}" not in readme] == []
