"""How each kind of operation makes a span of its frames from spans of its operands."""
