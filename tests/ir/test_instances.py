"""Finding the sizes in a step."""

import pytest

from torch_tvm_backend.ir import expr as E
from torch_tvm_backend.ir.instances import map_sizes, sizes_in
from torch_tvm_backend.ir.size import symbol
from torch_tvm_backend.ir.steps import Call, Launch, Loop
from torch_tvm_backend.ir.view import Buffer, View, allocate

N, FIXED = symbol(0, 2, 9), allocate("int32", (4,))
HIDING_PLACES = {
    "a buffer's size": Loop(FIXED, E.load(View(Buffer("int32", N + 4), (4,), (1,)))),
    "an offset": Loop(FIXED, E.load(View(Buffer("int32", 99), (4,), (1,), N))),
    "a constant": Loop(FIXED, E.load(FIXED) * E.const(N, "int32")),
    "an index's stride": Loop(FIXED, E.index([N])),
    "a check's limit": Loop(FIXED, E.checked(E.load(FIXED), N)),
    "a keyword": Call("f", print, (), (FIXED,), {"sizes": [3, N]}),
    "a launch's op": Launch("loop", print, Loop(allocate("int32", (N,)), E.const(1, "int32")), {}),
}


@pytest.mark.parametrize("step", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_it_finds_each_size_that_mapping_changes(step):
    changed = set()
    fixed = map_sizes(step, lambda size: changed.add(size) or 9)
    assert set(sizes_in(step)) == changed != set() and not sizes_in(fixed)
