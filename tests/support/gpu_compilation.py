"""A program that compiles every GPU kernel with the real compiler, which needs no GPU, and prints their names."""

import pkgutil
from importlib import import_module

from numba_cuda_mlir import cuda

import sepset_kernels.cuda
from sepset_kernels.cuda.runtime import DeviceKernel

COMPUTE_CAPABILITY = (9, 0)


def find_kernels():
    kernels = {}
    for module_info in pkgutil.iter_modules(sepset_kernels.cuda.__path__, "sepset_kernels.cuda."):
        members = vars(import_module(module_info.name))
        kernels |= {name: member for name, member in members.items() if isinstance(member, DeviceKernel)}
    return kernels


def compile_to_ptx(kernel):
    ptx, _ = cuda.compile_ptx(kernel.function, kernel.argument_types, cc=COMPUTE_CAPABILITY)
    return ptx


if __name__ == "__main__":
    for name, kernel in find_kernels().items():
        assert ".entry" in compile_to_ptx(kernel)
        print(name)
