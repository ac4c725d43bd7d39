"""Tiles as a graph for Dask. It is imported only when an input is a Dask array.

`parcel` packs the programs for the workers, `layers` turns a program and its boxes into tasks, and
`stages` does that for each step of a script.
"""
