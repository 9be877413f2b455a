"""Products with wgmma and TMA."""
