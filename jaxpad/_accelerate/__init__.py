"""Puts the convolutions, pools, pads and resizes of any JAX function on jaxpad's primitives."""
