"""How far a tensor is from the one that it should equal. Equal infinities agree, and so do NaNs."""

import torch


def distances(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """For each element. Where only one of the two is finite it is infinite."""
    wide = torch.complex128 if want.is_complex() else torch.float64
    got, want = got.to(wide), want.to(wide)
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """In the Euclidean norm, against that of the finite elements."""
    want = widened(want)
    return float(distances(got, want).norm() / (want.where(want.isfinite(), 0).norm() or 1))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
