"""What every operation needs from JAX: compilation, sharding, dtypes and linear maps."""
