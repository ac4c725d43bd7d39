"""Marks the trace of a model whose stream goes on from a state in format 2.

That state holds frames of the program as it was then, so `accelerate` turns no layout and makes no
choice by a grid's size, and tiles are cut as they were.
"""

import jax

resuming_format_2 = jax.make_user_context(default_value=False)
