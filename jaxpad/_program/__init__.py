"""Reads any JAX function from its jaxpr, for `accelerate`, `streaming`, `tiling` and `ragged`."""
