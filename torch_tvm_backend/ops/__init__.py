"""The kinds of step, one folder for each.

A folder's `__init__.py` defines the step, with its key and its summary, and imports neither PyTorch nor TVM. Its
`check.py` registers the step with the generic functions of `reference.py` and `comparison.py`: its result in plain
PyTorch, sample inputs that suit it, and how a kernel's result is held to that. `checking/` imports every `check.py`.
"""
