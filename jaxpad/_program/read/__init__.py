"""Turns a jaxpr into a flat graph. It knows no rules, so `accelerate` uses it too."""
