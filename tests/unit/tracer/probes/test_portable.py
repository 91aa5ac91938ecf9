"""The C++ that stands in for GCC's own under MSVC, and for a long double on Apple silicon."""

import ctypes
import math
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from nandbg.tracer._probes.native import build

pytestmark = pytest.mark.slow

DRIVER = """
#include "scan.cpp"
using namespace nandbg;
extern "C" uint64_t product(uint64_t a, uint64_t b) { return folded_product(a, b); }
extern "C" void scan(int element, const void* data, size_t count, double* found) {
  Totals t;
  add_elements(t, Element(element), data, count);
  const double mean = double(t.sum / (count - t.nan - t.inf));
  for (double one : {1.0 * t.nan, 1.0 * t.inf, t.min, t.max, mean, root_of(t.squares)}) {
    *found++ = one;
  }
}
"""
DTYPES = [np.float32, np.float64, np.float16]  # in the order of scan.h's `Element`


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    library = tmp_path_factory.mktemp("portable") / "portable.so"
    flags = ["-std=c++20", "-pedantic-errors", "-DNANDBG_PORTABLE", "-shared", "-fPIC"]
    command = ["c++", *flags, f"-I{Path(build.__file__).parent}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return ctypes.CDLL(library)


def test_a_product_is_folded_without_a_128_bit_integer(portable):
    portable.product.restype, portable.product.argtypes = ctypes.c_uint64, [ctypes.c_uint64] * 2
    numbers = [0, 1, 2**32 - 1, 2**64 - 1, *map(random.Random(0).getrandbits, [64] * 30)]
    pairs = [(a, b) for a in numbers for b in numbers]
    assert [portable.product(a, b) for a, b in pairs] == [
        (a * b >> 64) ^ (a * b % 2**64) for a, b in pairs
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [[], [math.nan, math.inf, -math.inf]])
def test_a_scan_is_right_without_vectors_or_a_long_double(portable, dtype, bad):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    for scale in (0, 1, float(limits.max) / 200, float(limits.tiny)):
        finite = (random.uniform(-1, 2, 9001) * scale).astype(dtype).tolist()
        values, found = np.array([*finite[:77], *bad, *finite[77:]], dtype), np.zeros(6)
        size = ctypes.c_size_t(len(values))
        portable.scan(DTYPES.index(dtype), values.ctypes, size, found.ctypes)
        assert list(found[:4]) == [len(bad[:1]), len(bad[1:]), min(finite), max(finite)]
        mean = math.fsum(value / len(finite) for value in finite)
        np.testing.assert_allclose(found[4:], [mean, math.hypot(*finite)], rtol=1e-4)
