"""Runs any function on one item, in storage that is larger than the item.

The function is traced with symbolic sizes, so every length in its program is a formula of the
item's size. `trace` finds the sizes that it accepts. `program` evaluates it at the largest of each
length: an item's own positions come first along every axis, and finite filler follows them.
The other modules hold the rules for the operations that must know where an item ends.
"""
