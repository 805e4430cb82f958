"""Compiles the Triton kernels for the compute capabilities in the arguments. It needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mocodad.measures.fused_inputs import _prepare_windows
from mocodad.sampling.fused import _WARP_COUNT, _sample_futures

SAMPLER_TYPES = {"shifts": "*fp16", "parameters": "*fp16", "parameter_stride": "i32"}
SAMPLER_CONSTANTS = {"SHIFTS": 544, "STEPS": 9, "DRAWS": 50, "ROWS_PER_LATENT": 50}


def compile_kernel(kernel, types, constants, warp_count, capability):
    types = types | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    alignments = {
        (index,): [["tt.divisibility", 16]] for index in range(len(signature) - len(constants))
    }
    return triton.compile(
        ASTSource(kernel, signature, constants, alignments),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warp_count, "num_stages": 1, "enable_fp_fusion": True},
    )


for capability in map(int, sys.argv[1:]):
    compile_kernel(_prepare_windows, {"part_table": "*i64"}, {}, 1, capability)
    sampler = compile_kernel(
        _sample_futures, SAMPLER_TYPES, SAMPLER_CONSTANTS, _WARP_COUNT, capability
    )
    print(sampler.metadata.shared)
