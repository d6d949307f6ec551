"""The backend's name, and the settings of one process group."""

import dataclasses

NAME = "xlax"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Pass as `pg_options`, alike on all ranks. A new group inherits the default group's.

    Attributes:
        fuse: Whether tensor collectives may join the traced graph, as in a backward pass and in
            `fused()`. If false, each runs at once as its own program, except in `torch.compile`.
        checks: Whether ranks compare each call before it runs, and a blocking call waits for the
            device. If false, a mismatch goes unnoticed and a call returns once it is launched.
        max_object_bytes: The largest pickle that one rank may send in an object collective.
        subgroups_on_device: If false, groups smaller than the world go through the host.
        auto_sync: Whether steps end by themselves, with no `torch_xla.sync()`. Only the default
            group's counts.
    """

    fuse: bool = True
    checks: bool = True
    max_object_bytes: int = 8 << 30
    subgroups_on_device: bool = True
    auto_sync: bool = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, expected = getattr(self, field.name), type(field.default)
            if type(value) is not expected:
                raise TypeError(
                    f"Options.{field.name} must be a {expected.__name__}, got {value!r}."
                )
        if self.max_object_bytes < 1:
            raise ValueError(
                f"Options.max_object_bytes must be positive, got {self.max_object_bytes}."
            )
