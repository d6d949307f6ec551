"""csrc/device/ lays out torch's classes as the installed torch's own headers do."""

from pathlib import Path

import torch

from harness import ROOT, run

EXECUTOR = "torch::lazy::LazyGraphExecutor"
# Our type, torch's, and the fields of each that must have the same offset.
TYPES = [
    ("OpKind", "torch::lazy::OpKind", "symbol=op"),
    ("Node", "torch::lazy::Node", "op=op_"),
    ("Output", "torch::lazy::Output", "node index"),
    ("Value", "torch::lazy::Value", "node index"),
    ("Device", "torch::lazy::BackendDevice", "type=type_ ordinal=ordinal_"),
    ("BufferInfo", f"{EXECUTOR}::DeviceDataInfo", "tensor_id"),
    ("Buffer", "torch::lazy::BackendData", "info=info_"),
    ("TensorData", "torch::lazy::LazyTensor::Data", "handle ir_value device"),
    ("DeviceContext", f"{EXECUTOR}::DeviceContextArena::DeviceContext", "tensors=tensors_data"),
    (
        "Collection",
        f"{EXECUTOR}::SyncTensorCollection",
        "stores_results=config.force_ltc_data may_donate=config.sync_ltc_data indices device",
    ),
    (
        "PostOrder",
        f"{EXECUTOR}::PostOrderData",
        "nodes=post_order emission_map parameters=parameters_data parameter_sequence",
    ),
    ("Unlocker", "torch::lazy::ExceptionCleanup", "status=status_"),
    ("Launch", f"{EXECUTOR}::Async", "wait=mwait unlockers=unlocker parameters=parameters_data"),
    ("Hash", "torch::lazy::hash_t", "low=lo_ high=hi_"),
]
DISPATCHER_TYPES = [
    ("Value", "c10::IValue", "integer=payload tag"),
    ("List", "c10::detail::ListImpl", "elements=list"),
    ("Operator", "c10::OperatorHandle", "entry=operatorDef_"),
    (
        "Kernel",
        "c10::KernelFunction",
        "functor=boxed_kernel_func_.functor_ boxed=boxed_kernel_func_.boxed_kernel_func_ "
        "unboxed=unboxed_kernel_func_ symbolic_unboxed=sym_unboxed_kernel_func_",
    ),
]
# Copied, or held in arrays.
WHOLE = {"OpKind", "Output", "Value", "Device", "PostOrder", "Hash", "Unlocker", "Operator"}


def test_each_field_is_where_torch_has_it(tmp_path):
    facts = [
        "std::is_trivially_copyable_v<torch::lazy::hash_t>",  # So they are returned in registers.
        "std::is_trivially_copyable_v<c10::Symbol>",
        "sizeof(torch::lazy::Util::EmitStatus) == sizeof(int)",
        "offsetof(c10::Dispatcher::OperatorDef, op) == 0",
        *(
            f"dispatcher::k{tag} == int(c10::IValue::Tag::{tag})"
            for tag in ("None", "Tensor", "Double", "Int")
        ),
    ]
    mirrors = [("lazy", *each) for each in TYPES]
    mirrors += [("dispatcher", *each) for each in DISPATCHER_TYPES]
    for space, ours, theirs, fields in mirrors:
        for field in fields.split():
            name, _, other = field.partition("=")
            facts.append(
                f"offsetof({space}::{ours}, {name}) == offsetof({theirs}, {other or name})"
            )
        if ours in WHOLE:
            facts.append(f"sizeof({space}::{ours}) == sizeof({theirs})")
    lines = ["#include <torch/csrc/lazy/core/lazy_graph_executor.h>", '#include "lazy.h"']
    lines += ["#include <ATen/core/dispatch/Dispatcher.h>", '#include "dispatcher.h"']
    lines += [f"static_assert({fact});" for fact in facts]
    (source := tmp_path / "layouts.cpp").write_text("\n".join(lines))
    folders = Path(torch.__file__).parent / "include", ROOT / "csrc" / "device"
    flags = "-std=c++17", "-fsyntax-only", "-fno-access-control", "-w"
    run("g++", *flags, *(f"-I{folder}" for folder in folders), source)
