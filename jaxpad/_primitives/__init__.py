"""The named primitives. Autodiff and batching see only these; the back end is chosen below."""
