"""What the faces that are Flax modules have in common."""
