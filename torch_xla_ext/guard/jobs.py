"""The files through which `xlax status` finds a user's jobs. They hold the keys to the beacons.

Each rank holds a lock on a file of its own. So a file is stale as soon as its rank has ended, in
whatever way, and whichever process gets its pid.
"""

import contextlib
import fcntl
import json
import os
import stat
import tempfile
from pathlib import Path
from typing import Any

from torch_xla_ext.bootstrap import addresses

VERSION = 1


def folder(*, create: bool = False) -> Path:
    """It follows no variable that differs between a user's shells, as TMPDIR may."""
    path = Path(os.environ.get("XLAX_RUNTIME_DIR") or "/tmp", f"xlax-{os.geteuid()}").absolute()
    if create:
        path.mkdir(0o700, parents=True, exist_ok=True)
    found = path.lstat()
    if not (stat.S_ISDIR(found.st_mode) and _is_private(found)):
        raise PermissionError(f"{path} is not a folder that only this user can open")
    return path


def _is_private(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & 0o077


class JobFile:
    def __init__(self, job: dict[str, Any], rank: int) -> None:
        self._path = folder(create=True) / f"{job['id']}-{rank}.json"
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent) as draft:
            json.dump({"version": VERSION, **job}, draft)
            draft.flush()
            # A forked child must not hold the lock after the rank has died.
            self._lock = addresses.private(open(draft.name, "r+b", 0))  # type: ignore[arg-type]  # noqa: SIM115
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.link(draft.name, self._path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        self._lock.close()


def _read(path: Path) -> dict[str, Any] | None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return dict(json.load(file))
    path.unlink()
    return None


def running() -> list[dict[str, Any]]:
    """This user's jobs that have a rank on this host, oldest first. Stale files are removed."""
    jobs = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder().glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
                if job := _read(path):
                    jobs[job["id"]] = job
    return sorted(jobs.values(), key=lambda job: job["started"])
