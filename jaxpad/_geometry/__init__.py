"""Argument checks and shape rules. Nothing here traces or runs an array operation."""
