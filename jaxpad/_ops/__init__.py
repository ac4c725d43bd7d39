"""The public operations: each checks its arguments, plans with ints, then runs the plan."""
