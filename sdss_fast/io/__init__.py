"""Parsing of files and data frames into typed columns, and the on-disk column store.

This package does not depend on treatments or stages. `table`, `labels` and `errors` need only
NumPy; the modules that read or parse data import Arrow.
"""
