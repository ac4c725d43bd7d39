"""Each primitive in plain JAX: for any device, mesh or export."""
