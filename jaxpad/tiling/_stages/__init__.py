"""Tiles in stages. A function whose outputs depend only on their neighbourhood has one.

The function is traced once, at its whole size. Where an operation needs all of a grid, or positions
far from its own, that grid is finished and stored first. `flows` finds the tiled axes of each
value, `staging` gives each its stage, `demands` says what a tile of a stage needs, `tile` computes
that, and `on_host` and `traced` go through the tiles.
"""
