"""The operations on JAX's stock primitives: what GPU and TPU run."""
