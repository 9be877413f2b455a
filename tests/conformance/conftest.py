import pytest


@pytest.fixture(autouse=True)
def _cache_shared_by_workers(tmp_path_factory, monkeypatch):
    """Many ops need the same kernels, and building them is most of the time."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if own.name.startswith("popen-") else own
    monkeypatch.setenv("TORCH_TVM_CACHE_DIR", str(root / "conformance"))
