"""A grouped product whose weights are dequantized just for it."""

from __future__ import annotations

from ..group import Pattern


class Widened(Pattern):
    """The parts are the loop that dequantizes all groups' weights, and the product."""

    rounds = True
