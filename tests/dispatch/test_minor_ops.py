"""What a quick race leaves out, and what the user's own modes see of it."""

import torch
from support import compile_and_run
from torch.utils.flop_counter import FlopCounterMode

from torch_tvm_backend.dispatch.candidates import shortlist


def test_a_minor_group_races_its_parts_only_where_they_may_win():
    def families(fused, **how):
        return {name for name, _ in shortlist({fused: [{}], "apart": [{"vendor": False}]}, "quick", **how)}

    assert families("sweep", is_minor=True) == {"sweep"}
    assert families("sweep") == {"sweep", "apart"}
    assert families("rows", is_minor=True) == {"rows", "apart"}


def test_a_dispatch_mode_sees_no_check_and_no_race(tmp_path):
    x, weight = torch.randn(24, 40, requires_grad=True), torch.randn(40, 56)
    run = compile_and_run(lambda x: (x @ weight).relu().sum(), x, grad=True, cache_dir=tmp_path)
    with FlopCounterMode(display=False) as counter:
        run.output.backward()  # which compiles the backward graph
    assert counter.get_total_flops() <= 2 * 24 * 40 * 56
    torch.testing.assert_close(x.grad, (x @ weight > 0).float() @ weight.T, rtol=1e-4, atol=1e-4)
