"""Each primitive for one CPU, in C++."""
