import pytest

from torch_tvm_backend.exporting import checking


@pytest.fixture
def unchecked(monkeypatch):
    """The test compares the results itself, and saves starting a process."""
    monkeypatch.setattr(checking, "check", lambda *_: None)
