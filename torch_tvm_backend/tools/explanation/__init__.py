"""What became of each op of a model, where the time goes, and what to do about it."""

from ...toolchain.requirements import import_tvm

import_tvm()  # checks its version before any module here imports it
