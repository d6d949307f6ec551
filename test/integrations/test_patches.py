"""Every patch leaves CPU tensors and other backends alone."""

import json
from pathlib import Path

import pytest

from harness import ROOT, free_port, python

pytestmark = pytest.mark.quick

# The patches by which no CPU program can pass, apart from those to torch_xla and its kernels.
OUT_OF_REACH = {
    # A class and a module, which are not called. The probes compare their effects.
    "torch.nn:GRU",
    "torch:Generator",
    "torch:device",
    "torch.optim.optimizer:Optimizer",
    "torch:_register_device_module",
    # Where these act, torch alone raises.
    "torch:ops.aten._pin_memory.default",
    "torch.serialization:register_package",
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor",
    # The dispatcher sends only a copy that involves an XLA tensor here.
    "torch:ops.aten._copy_from.default",
    "torch:ops.aten._to_cpu.default",
    # The patch to DTensor's dispatch, which is reached, sends only an XLA mesh here.
    "torch:ops.aten.layer_norm.default",
    "torch:ops.aten.scaled_dot_product_attention.default",
    # torch makes no such tracker for the CPU.
    "torch.distributed.tensor._random:OffsetBasedRNGTracker._distribute_region",
}


def reports(folder, *arguments):
    env = {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": 0,
        "PJRT_DEVICE": "MULTICPU" if arguments else "CPU",
        "MULTICPU_STRICT": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    python(Path(__file__).with_name("cpu_program.py"), folder, *arguments, env=env)
    return [json.loads((folder / f"report{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    return reports(tmp_path_factory.mktemp("patched"), "patched")


def test_a_cpu_program_gives_what_it_gives_without_the_package(patched, tmp_path):
    for ours, stock in zip(patched, reports(tmp_path), strict=True):
        assert ours["results"] == stock["results"]


def test_that_program_passes_by_every_patch(patched):
    """If this fails for a new patch, add a probe to cpu_program.py."""
    first, second = ({tuple(slot) for slot in report["missed"]} for report in patched)
    missed = {target for target, dispatch_key in first & second if "XLA" not in dispatch_key}
    assert {target for target in missed if not target.startswith("torch_xla")} == set(OUT_OF_REACH)


SWITCHED_OFF = """
import torch, torch_xla, torch_xla_ext

def state():
    from torch_xla_ext.patching.registry import PATCHES

    counts = torch.tensor([True, True]).to("xla").cumsum(0).tolist()
    has_backend = "xlax" in torch.distributed.Backend.backend_list
    print(any(patch.installed for patch in PATCHES), has_backend, hasattr(torch, "xla"), counts)

state()
torch_xla_ext.register()
state()
"""


def test_without_autoload_multicpu_has_stock_torch_xla_until_register_is_called():
    out = python("-c", SWITCHED_OFF, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}).stdout
    assert out == "False False False [True, True]\nTrue True True [1, 2]\n"


def test_accelerate_is_not_patched_where_it_does_not_run_on_xla():
    program = (
        "import torch_xla_ext.accelerate, accelerate\n"
        "from torch_xla_ext.patching.registry import PATCHES\n"
        "device = accelerate.Accelerator().device\n"
        "print(device, {p.when.description for p in PATCHES if p.installed})"
    )
    out = python("-c", program, env={"USE_TORCH_XLA": 0}).stdout
    assert out == "cpu {'On `import torch`'}\n"


HALF_LOADED = """
from torch_xla_ext.patching.registry import Moment, patch

moment = Moment("While this module loads")
for name in ("first", "second"):
    patch(f"library:{name}", moment, "Adds one", on_import=True)(lambda original: original() + 1)
moment.install()

def first(): return 10
def second(): return 20
"""


def test_a_module_that_imports_us_is_patched_once_it_has_loaded(tmp_path):
    (tmp_path / "library.py").write_text(HALF_LOADED)
    program = "import library; print(library.first(), library.second())"
    assert python("-c", program, cwd=tmp_path).stdout == "11 21\n"


def test_the_manual_lists_the_patches_as_they_are():
    listed = python(ROOT / "docs" / "list_patches.py").stdout
    assert listed == (ROOT / "docs" / "patches.md").read_text(), "run `make docs`"
