"""Puts the layers of any JAX function on jaxpad's primitives."""
