"""Checks with the real NVRTC and CuPy that need no GPU."""

import io
import re
from pathlib import Path

import pytest

import gpusmo
from gpusmo.devices.cuda import launch as cuda
from gpusmo.devices.cuda.tuning import H100


@pytest.mark.parametrize(
    "architecture",
    [90, *(pytest.param(number, marks=pytest.mark.slow) for number in (75, 80, 120))],
)
def test_kernels_compile_without_spills(nvrtc_program, architecture):
    program = nvrtc_program(
        cuda.read_kernel_source(), "gpusmo.cu", name_expressions=cuda.KERNEL_NAMES, method="cubin"
    )
    log = io.StringIO()
    options = *cuda.COMPILE_OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"
    program.compile(options, log)
    entries = log.getvalue().split("Compiling entry function")[1:]
    assert len(entries) == len(cuda.KERNEL_NAMES)
    for entry in entries:
        max_spill_bytes = 16 if "solve_subproblemIf" in entry or "add_radial_rows" in entry else 0
        assert max(map(int, re.findall(r"(\d+) bytes spill", entry))) <= max_spill_bytes
        # Other kernels may be launched with 1,024 threads, or need that many on a multiprocessor.
        has_few_threads = re.search("solve_subproblemId|add_radial_rows|apply_epilogue", entry)
        assert int(re.search(r"Used (\d+) registers", entry)[1]) <= (128 if has_few_threads else 64)
    static_shared_bytes = max(
        int(re.search(r"(\d+) bytes smem", entry)[1])
        for entry in entries
        if "solve_subproblem" in entry
    )
    assert static_shared_bytes + H100.max_block_row_bytes * 5 // 4 <= 48 << 10


def test_kernels_need_no_instruction_that_maxwell_lacks(nvrtc_program):
    """NVRTC 13 cannot target Maxwell, so this looks for the atomic addition of doubles."""
    program = nvrtc_program(
        cuda.read_kernel_source(), "gpusmo.cu", name_expressions=["reduce_kkt_final"]
    )
    ptx, _ = program.compile((*cuda.COMPILE_OPTIONS, "-arch=compute_75"))
    atomics = re.findall(rb"\b(?:atom|red)\.\S+", ptx)
    assert atomics
    assert not [name for name in atomics if name.endswith(b"f64")]


def test_cupy_has_every_array_function_that_the_source_calls():
    cupy = pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    import array_api_compat.cupy as xp

    source = "".join(path.read_text() for path in Path(gpusmo.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"\bxp\.(\w+)", source))
    assert len(names) > 20
    assert [name for name in names if not hasattr(xp, name)] == []
    assert hasattr(cupy.ndarray, "mT")
