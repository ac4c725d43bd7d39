"""Tiles in stages. A function whose outputs depend only on their neighbourhood has one.

The function is traced once, at its whole size. Where an operation needs all of a grid, or positions
far from its own, that grid is finished and stored first. `flows` finds the tiled axes of each
value, `staging` gives each its stage, `demands` says what a tile of a stage needs, `tile` computes
that, and `traced` goes through the tiles under `jit`. For an eager or a lazy run, `script` lists
the programs, and `on_host` runs them in this process.
"""
