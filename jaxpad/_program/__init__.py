"""Reads any JAX function from its jaxpr, for `streaming` and `tiling`."""
