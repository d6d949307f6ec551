from typing import Any

class Job:
    program: int
    devices: list[int]
    refusal: str | None
    arguments: list[list[int]]
    outputs: list[list[int]]
    def upload(self, row: int, position: int) -> tuple[Any, int, list[int]]: ...
    def set_addresses(self, row: int, addresses: list[int]) -> None: ...
    def finish(self, failure: str | None) -> None: ...

class Errands:
    job: Job | None
    released_buffers: list[int]
    released_programs: list[int]

def next_errands() -> Errands | None: ...
def close() -> None: ...
def set_memory_limit(bytes: int) -> None: ...
