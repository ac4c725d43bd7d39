"""Forms of the operations that XLA compiles well for CPU. They are correct on any platform."""
