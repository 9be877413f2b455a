"""The candidates for each fused op. Only `library` and `catalogue` import PyTorch, which build workers lack.

The configs' keys, which records store, in CUTLASS's terms:

    groups, slices        cooperative warpgroups on one tile, and the 64-row slices of each
    teams                 ping-pong: so many sets of warpgroups, each on its own tile
    columns, tile, keys   the tile's N; (M, N, a warp's M, a warp's N); attention's tile of keys
    split, parts, shares  split-K, or its kin for reductions and keys
    halo, trim            taps share one load of x; tiles skip the taps that see only padding
    bulk, grouped         in attention's gradient: dQ is added by bulk copies; a block sums the heads that share keys
    gather, resident      the loader looks up rows; the most blocks on a multiprocessor
"""
