"""Filling the cache ahead of time."""

from ...toolchain.requirements import import_tvm

import_tvm()  # checks its version before any module here imports it
