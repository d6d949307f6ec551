"""Write the patch series for pytorch/xla and accelerate, made against the installed packages."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import edits

HERE = Path(__file__).resolve().parent
YAPF_VERSION = "0.40.2"
# The wheel lacks pytorch/xla's .style.yapf, which amounts to this: two spaces and 80 columns.
YAPF_STYLE = {
    "based_on_style": "yapf",
    "allow_multiline_dictionary_keys": "false",
    "split_before_bitwise_operator": "false",
    "split_before_dot": "false",
}


def _installed(package: str, requirement: str) -> metadata.Distribution:
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        raise SystemExit(f"{package} is not installed. Run: pip install {requirement}") from None


def _yapf(source: str) -> str:
    requirement = f"yapf=={YAPF_VERSION}"
    if (found := _installed("yapf", requirement).version) != YAPF_VERSION:
        raise SystemExit(f"expected {requirement}, found {found}. Run: pip install {requirement}")
    from yapf.yapflib.yapf_api import FormatCode  # type: ignore[import-untyped]

    return FormatCode(source, style_config=YAPF_STYLE)[0]


@dataclass(frozen=True)
class Series:
    folder: str
    package: str
    written_for: str
    source_root: str  # Where upstream's repository keeps the package.
    format: Callable[[str], str] = str


SERIES = (
    Series("pytorch-xla", "torch_xla", "2.9.0", "", _yapf),
    Series("accelerate", "accelerate", "1.16.0", "src/"),
)


def _git(repository: Path, *arguments: str) -> str:
    """Run git apart from the user's settings, which could sign commits or reshape diffs."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=torch_xla_ext", "-c", "user.email=torch_xla_ext@example.invalid"]
    command = ["git", *identity, "-c", "init.defaultBranch=main", *arguments]
    return subprocess.check_output(command, cwd=repository, env=env, encoding="utf-8")


def _commit(repository: Path, files: dict[str, str], message: str) -> None:
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text, "utf-8")
    _git(repository, "add", *files)
    _git(repository, "commit", "--quiet", "--message", message)


def build(series: Series, output: Path) -> None:
    requirement = f"{series.package}=={series.written_for}"
    installed = _installed(series.package, requirement)
    patches = [edits.read_patch(path) for path in sorted((HERE / series.folder).glob("*.py"))]
    files = {
        name: installed.locate_file(name.removeprefix(series.source_root)).read_text("utf-8")
        for name in {edit.file for _, changes in patches for edit in changes}
        if name.startswith(f"{series.source_root}{series.package}/")
    }
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        _git(repository, "init", "--quiet")
        _commit(repository, files, "Base")
        for message, changes in patches:
            for edit in changes:
                try:
                    files[edit.file] = edits.apply(edit, files.get(edit.file, ""))
                except edits.EditError as error:
                    raise SystemExit(
                        f"{edit.file} of {series.package} {installed.version}: {error}. "
                        f"The series was written for {requirement}."
                    ) from None
            for name in {edit.file for edit in changes}:
                files[name] = series.format(files[name])
            _commit(repository, files, message)

        output.mkdir(parents=True, exist_ok=True)
        for stale in output.glob("[0-9][0-9][0-9][0-9]-*.patch"):
            stale.unlink()
        options = ["--zero-commit", "--no-signature", "--patience", f"-{len(patches)}"]
        print(_git(repository, "format-patch", *options, "-o", str(output)), end="")
    description = (HERE / series.folder / "PR.md").read_text("utf-8")
    (output / "PR.md").write_text(
        f"{description}\nThe patches were made against {series.package} {installed.version}.\n",
        "utf-8",
    )
    print(output / "PR.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets one folder for each series")
    output = parser.parse_args().output.resolve()
    if output == HERE or output.is_file():
        parser.error(f"expected a folder for the results, such as build/upstream, but got {output}")
    for series in SERIES:
        build(series, output / series.folder)


if __name__ == "__main__":
    main()
