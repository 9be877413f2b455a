"""What the GPU templates share: pipelines, tensor maps, tile schedulers, MMA instructions and the epilogue."""
