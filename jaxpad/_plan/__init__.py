"""Arguments, layouts and stencils, as a few hashable numbers. Nothing here makes a JAX array."""
