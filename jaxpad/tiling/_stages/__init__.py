"""Tiles in stages, for a function whose outputs depend on more than their neighbourhood.

The function is traced once, at its whole size. Where an operation needs all of a grid, or positions
far from its own, that grid is finished and stored first. `reading` finds the tiled axes of each
value, `schedule` gives each its stage, `demands` says what a tile of a stage needs, `tile` computes
that, and `on_host` and `traced` go through the tiles.
"""
