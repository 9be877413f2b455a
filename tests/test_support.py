"""The accuracy bound that the other tests rely on can fail."""

import math

import pytest
import torch
from support import assert_as_accurate_as_eager


@pytest.mark.parametrize("factor", [1.01, math.nan, math.inf])
def test_a_small_wrong_output_does_not_hide_beside_a_large_one(factor):
    def function(x):
        return x * 1e6, x[:2] * 1e-3, x * 0

    x = torch.randn(64)
    large, small, zeros = function(x)
    assert_as_accurate_as_eager((large, small, zeros), function, x)
    with pytest.raises(AssertionError, match="output 1"):
        assert_as_accurate_as_eager((large, small * factor, zeros), function, x)
    with pytest.raises(AssertionError, match="output 2"):
        assert_as_accurate_as_eager((large, small, zeros + 1e-3), function, x)
