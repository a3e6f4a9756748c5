"""Compile each launch that the backend makes, for a GPU that need not be present."""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchem as te
from torchem.kernels import Linear, gpu
from torchem.kernels.chains import gpu as chains
from torchem.kernels.gpu.launch import TILING

# What consumer cards have; sm_80 and sm_90 have 163 and 227 KB.
SHARED_BYTES = 99 * 1024
TYPES = {
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}
compiled = {}


def compile_launch(kernel, programs, *arguments, warps=0, **constants):
    types = ["*" + TYPES[a.dtype] if torch.is_tensor(a) else "i32" for a in arguments]
    key = kernel.__name__, types[0], *constants.items()
    if key not in compiled:
        signature = dict(zip(kernel.arg_names, types)) | dict.fromkeys(constants, "constexpr")
        compiled[key] = triton.compile(
            ASTSource(kernel, {name: signature[name] for name in kernel.arg_names}, constants),
            GPUTarget("cuda", int(sys.argv[1]), 32),
            {"num_warps": warps or TILING.warps, "num_stages": TILING.stages},
        )
        print(key, compiled[key].metadata.shared)


with mock.patch.object(gpu, "launch", compile_launch), torch.no_grad():
    # The largest tile of each shape: one pass over many components, and many columns.
    for kind, d, k, dtype in [
        ("diag", 32, 128, torch.float32),
        ("diag", 100, 200, torch.float16),
        ("full", 100, 2, torch.float32),
    ]:
        gaussians = te.GaussianMixture(k, d, kind).components.gaussians()
        x = torch.zeros(8, d, dtype=dtype)
        gpu.gradients(x, gaussians, True, weight=torch.ones(8))
        gpu.statistics(x, gaussians, None, shares=torch.ones(k, 8))
    linear = Linear(torch.zeros(200, 100), torch.zeros(200))
    gpu.statistics(torch.zeros(8, 100), linear, None)
with mock.patch.object(chains, "launch", compile_launch):
    for k, matrices, maximize in [(128, 1, False), (3, 5, True)]:
        shapes = (1, k, 5), (1, matrices, k, k), (1, k, 1)
        scores, matrix, incoming = (torch.zeros(shape, dtype=torch.float64) for shape in shapes)
        first = torch.zeros(1, dtype=torch.long)
        chains.triton_sweep(
            scores, matrix, first.expand(5), incoming, first, first, maximize, not maximize
        )

assert {key[0] for key in compiled} == {
    "sweep",
    "infer",
    "add_diagonal",
    "choose",
    "add_full",
    "pull",
}
assert max(kernel.metadata.shared for kernel in compiled.values()) <= SHARED_BYTES
