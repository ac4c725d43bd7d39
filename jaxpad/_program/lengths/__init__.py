"""How a program depends on the lengths of its input.

A `Length` is a formula of those, which holds in a `Domain`. It has two sources. `symbols` traces
the function once, with lengths that note each comparison. If the function needs real ints, `merge`
lines up plain traces instead, and `fit` explains each number that varies. `check` and `twins`
compare what has been read with further plain traces.
"""
