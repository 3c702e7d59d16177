"""The image's Triton compiles every kernel launch for AMD's two architectures, with no GPU."""

import os
import pkgutil
import re
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rocm_rl.engine import kernels as engine_kernels
from rocm_rl.trainer import kernels as trainer_kernels
from tests import jobs
from tests.trainer.amd_kernels.cases import CASES, fp8_cases

IMAGE_TRITON = re.search(
    r"^triton==(\S+)", (jobs.ROOT / "scripts/lock-image.txt").read_text(), re.MULTILINE
)[1]
LDS = {"gfx942": 64 << 10, "gfx950": 160 << 10}
TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e4m3fnuz: "*fp8e4b8",
    torch.float8_e5m2: "*fp8e5",
    int: "i32",
    float: "fp32",
}


E4M3 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


def launches_of(cases):
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            triton.JITFunction,
            "run",
            lambda kernel, *args, **more: seen.append((kernel, args, more)),
        )
        patch.setattr(torch.version, "hip", "7.2")
        for case, size in cases:
            case("cpu", torch.bfloat16, size)
    return seen


@pytest.fixture(scope="module")
def launches():
    return launches_of(CASES)


def build(kernel, args, arch, launch, small_tensors=True, registers="[sv]gpr"):
    """Compile one launch, and return its bytes of LDS and its number of spilled registers.

    Arguments get the attributes that Triton's launcher gives them. It marks a tensor below 2 GiB as
    such, and the compiler then emits buffer loads and stores for it.
    """
    signature, constants, attributes = {}, {}, {}
    keyword_args = [launch[parameter.name] for parameter in kernel.params[len(args) :]]
    arguments = zip(kernel.params, [*args, *keyword_args], strict=True)
    for index, (parameter, value) in enumerate(arguments):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = TYPES[getattr(value, "dtype", type(value))]
        is_multiple = isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize
        if torch.is_tensor(value) or is_multiple:
            attributes[index,] = [["tt.divisibility", 16]]
        if torch.is_tensor(value) and small_tensors:
            attributes[index,].append(["tt.pointer_range", 32])
    options = {name: value for name, value in launch.items() if name in ("num_warps", "num_stages")}
    built = triton.compile(
        ASTSource(kernel, signature, constants, attributes), GPUTarget("hip", arch, 64), options
    )
    return built.metadata.shared, sum(
        map(int, re.findall(rf"\.{registers}_spill_count:\s*(\d+)", built.asm["amdgcn"]))
    )


if triton.__version__ == IMAGE_TRITON:

    @pytest.mark.parametrize("small_tensors", [True, pytest.param(False, marks=pytest.mark.slow)])
    @pytest.mark.parametrize("arch", LDS)
    def test_each_fits_the_lds_and_spills_no_register(launches, arch, small_tensors):
        for kernel, args, launch in launches:
            lds, spilled = build(kernel, args, arch, launch, small_tensors)
            assert lds <= LDS[arch], kernel
            assert not spilled, kernel

    @pytest.mark.slow
    @pytest.mark.parametrize("small_tensors", [True, False])
    @pytest.mark.parametrize("arch", LDS)
    def test_each_fits_the_lds_with_fp8_weights_and_cache(arch, small_tensors):
        """Some spill scalar registers, but those go to vector registers and not to memory."""
        for kernel, args, launch in launches_of(fp8_cases(E4M3[arch])):
            lds, spilled = build(kernel, args, arch, launch, small_tensors, registers="vgpr")
            assert lds <= LDS[arch], kernel
            assert not spilled, kernel
else:

    def test_under_the_images_triton(pytestconfig):
        """This file runs again in a process of its own, with that release first on the path."""
        paths = [
            str(jobs.unpacked("triton", IMAGE_TRITON)),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        selection = ["-k", "fits_the_lds", "-m", pytestconfig.getoption("markexpr")]
        command = [sys.executable, "-m", "pytest", "-q", __file__, *selection]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True)


def with_its_helpers(kernel):
    """Return the kernel and every Triton function that it calls, directly or not."""
    helpers = [
        value
        for name, value in kernel.__globals__.items()
        if isinstance(value, triton.JITFunction) and value is not kernel
        if re.search(rf"\b{name}\(", kernel.src)
    ]
    return {kernel}.union(*map(with_its_helpers, helpers))


@pytest.mark.parametrize("kernels", [trainer_kernels, engine_kernels])
def test_no_kernel_is_left_out(launches, kernels):
    launched = {kernel for kernel, *_ in launches + launches_of(fp8_cases(E4M3["gfx950"]))}
    built = set().union(*map(with_its_helpers, launched))
    for module in pkgutil.iter_modules(kernels.__path__):
        for name, value in vars(import_module(f"{kernels.__name__}.{module.name}")).items():
            if isinstance(value, triton.JITFunction):
                assert value in built, name


@triton.jit
def _too_wide(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + tl.arange(0, BLOCK), values / tl.sum(values))


def test_an_injected_spill_is_seen():
    assert build(_too_wide, (torch.empty(1), 1 << 18), "gfx942", {})[1] > 0
