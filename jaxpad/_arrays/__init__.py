"""Small tools on JAX arrays: their types and their axes."""
