"""Products with mma.sync, for every GPU from Turing on."""
