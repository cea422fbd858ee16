"""The GPU's lookup, under Triton's interpreter where there is no GPU."""

from collections import Counter

import pytest

from drafting.sources import SOURCES
from drafting.sources.lookup import Shape
from tests.engine.lookup_kernel import FILLER
from tests.engine.scenario import in_a_process


@pytest.fixture(scope="module")
def played():
    return in_a_process("lookup_kernel", steps=60)


@pytest.mark.gpu
def test_the_kernel_drafts_what_the_host_would(played):
    assert played["device"] == played["host"]
    drafts = [(source, length) for source, length, *_ in played["host"] if length]
    by_source = Counter(source for source, _ in drafts)
    assert min(by_source[source] for source in range(len(SOURCES))) >= 5
    assert max(length for _, length in drafts) == 31


@pytest.mark.gpu
def test_without_the_kernel_the_drafters_tokens_are_padded(played):
    assert played["alone"] == [[5, 6, FILLER, FILLER], [0, 2, 5, 6, -1, -1]]


@pytest.mark.parametrize("gpu", ["gfx942", "gfx950"])
def test_it_compiles_for_amds_gpus(gpu):
    import triton
    from triton.backends.compiler import GPUTarget

    from drafting.engine.kernels.lookup import choose_drafts, constants

    fixed = constants(Shape(256, 131_072, 151_936, 31), k=7, filler=151_935)
    types = dict.fromkeys(choose_drafts.arg_names, "*i32") | dict.fromkeys(fixed, "constexpr")
    types |= dict.fromkeys(("out", "rows", "drafted", "owners", "tables"), "*i64")
    types |= dict.fromkeys(("drafted_stride", "copy_tokens", "passes"), "i32")
    source = triton.compiler.ASTSource(choose_drafts, types | {"known_chances": "*fp32"}, fixed)
    binary = triton.compile(source, target=GPUTarget("hip", gpu, 64)).asm
    assert binary["hsaco"].startswith(b"\x7fELF")
    assert gpu in binary["amdgcn"]
