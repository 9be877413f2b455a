"""`torch.compiler.save_cache_artifacts` is public, but adding a kind of artifact to it is not."""

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

__all__ = ["CacheArtifact", "CacheArtifactFactory", "CacheArtifactManager"]
