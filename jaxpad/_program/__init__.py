"""Reads any JAX function, so that `streaming`, `tiling` and `ragged` can compute it in pieces.

A chunk, a tile and an item are all pieces of a value, whose true start and end may be traced.
"""
