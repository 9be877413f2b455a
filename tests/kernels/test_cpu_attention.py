"""On the CPU, attention reads only the filled part of a static cache or a padded text, and no repeated keys."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_and_run, only_family

from torch_tvm_backend.ops.attention import Attention


def attend(query, keys, values, ends):
    keys, values = (each[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for each in (keys, values))
    return F.scaled_dot_product_attention(query, keys, values, (torch.arange(40) < ends[:, None])[:, None, None])


def test_keys_after_the_last_visible_one_are_not_read():
    query, keys, values = torch.randn(2, 6, 1, 16), torch.randn(2, 2, 40, 16), torch.randn(2, 2, 40, 16)
    run = compile_and_run(attend, query, keys, values, torch.tensor([3, 9]))
    (choice,) = (choice for choice in run.choices if isinstance(choice.step, Attention))
    assert choice.step.key.shape == keys.shape and choice.winner.family == "library"
    for ends in ([3, 9], [40, 1], [0, 5], [0, 0]):
        want, spoiled = attend(query, keys, values, torch.tensor(ends)), values.clone()
        spoiled[:, :, max(*ends, 1) :] = torch.nan
        with torch.no_grad():
            torch.testing.assert_close(run.function(query, keys, spoiled, torch.tensor(ends)), want)


@pytest.mark.parametrize("vectors", [2, 3])
def test_each_text_is_read_up_to_its_own_padding(vectors):
    query, keys, values = torch.randn(2, 6, 40, 16), torch.randn(2, 2, 40, 16), torch.randn(2, 2, 40, 16)
    with only_family("cpu_attention", lambda configs: [{"vectors": vectors}]):
        run = compile_and_run(attend, query, keys, values, torch.tensor([3, 9]), tune="off")
    assert run.kernels["cpu_attention"] == 1
    for ends in ([3, 9], [40, 1], [0, 25]):
        want, spoiled = attend(query, keys, values, torch.tensor(ends)), values.clone()
        for text, end in zip(spoiled, ends, strict=True):
            text[:, end:] = torch.nan
        with torch.no_grad():
            torch.testing.assert_close(run.function(query, keys, spoiled, torch.tensor(ends)), want)
