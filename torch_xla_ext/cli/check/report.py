"""What `xlax check` found, as a table or as JSON."""

import collections
import dataclasses
import json
import textwrap

from torch_xla_ext.cli.check.supervisor import Result

_JSON_VERSION = 1
# For each group of cases that an option can avoid: what went wrong, and the option.
_ADVICE = {
    "lone subgroup": (
        "A subgroup could not run while the other ranks stayed idle. Send subgroups over the host",
        "subgroups_on_device=False",
    ),
    "fused": (
        "A collective went wrong as part of a larger graph. Run each as its own program",
        "fuse=False",
    ),
}


def _is_bad(result: Result) -> bool:
    return result.status in ("failed", "hung", "crashed")


def _verdict(row: list[Result]) -> str:
    others = collections.defaultdict(list)
    for result in row:
        if result.status != "ok":
            others[result.status].append(result.name.dtype)
    if list(others) == ["skipped"]:
        return f"skipped: {row[0].detail}"
    parts = [
        status.upper() + (f": {', '.join(labels)}" if len(labels) < len(row) else "")
        for status, labels in others.items()
    ]
    return "; ".join(parts) or "ok"


@dataclasses.dataclass
class Report:
    versions: dict[str, str | None]
    topology: str | None
    device: str | None = None
    ranks: int | None = None
    results: list[Result] = dataclasses.field(default_factory=list)
    problem: str | None = None  # Why the check could not start, or could not go on.

    @property
    def exit_code(self) -> int:
        return 2 if self.problem else int(any(map(_is_bad, self.results)))

    def _advice(self) -> list[str]:
        bad = {result.name.group for result in self.results if _is_bad(result)}
        return [
            f'{text} with init_process_group("xlax", pg_options=torch_xla_ext.Options({option})).'
            for group, (text, option) in _ADVICE.items()
            if group in bad
        ]

    def as_json(self) -> str:
        cases = [
            {"name": str(r.name), "status": r.status, "detail": r.detail} for r in self.results
        ]
        fields = {
            "version": _JSON_VERSION,
            "ok": self.exit_code == 0,
            "versions": self.versions,
            "device": self.device,
            "topology": self.topology,
            "ranks": self.ranks,
            "problem": self.problem,
            "advice": self._advice(),
            "cases": cases,
        }
        return json.dumps(fields, indent=2)

    def _table(self) -> str:
        rows = collections.defaultdict(list)
        for result in self.results:
            rows[result.name.group, result.name.call].append(result)
        lines = [("Group", "Call", "Passed", "Result")]
        for (group, call), row in rows.items():
            passed = sum(result.status == "ok" for result in row)
            lines.append((group, call, f"{passed}/{len(row)}", _verdict(row)))
        a, b, c = (max(len(line[i]) for line in lines) for i in range(3))
        return "\n".join(f"{w:{a}}  {x:{b}}  {y:>{c}}  {z}" for w, x, y, z in lines)

    def as_text(self) -> str:
        facts = {name: version or "not installed" for name, version in self.versions.items()}
        if self.topology:
            facts["topology"] = f"{self.topology} (compiled, not run)"
        elif self.device:
            facts["device"] = self.device
        if self.ranks:
            facts["ranks"] = str(self.ranks)
        blocks = ["\n".join(f"{name:14} {value}" for name, value in facts.items())]
        if self.results:
            blocks.append(self._table())
            for result in filter(_is_bad, self.results):
                summary, _, rest = result.detail.partition("\n")
                heading = f"{result.name} {result.status} {summary}"
                blocks.append(f"{heading}\n{textwrap.indent(rest, '  ')}".rstrip())
            counts = collections.Counter(result.status for result in self.results)
            blocks += [*self._advice(), ", ".join(f"{n} {status}" for status, n in counts.items())]
        if self.problem:
            blocks.append(f"Cannot check: {self.problem}")
        return "\n\n".join(blocks)
