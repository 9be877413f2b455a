"""A model as one TVM module, which runs without PyTorch and without this package."""

from ..toolchain.requirements import import_tvm

import_tvm()  # checks its version before any module here imports it
