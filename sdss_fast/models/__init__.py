"""Regression, classification and survival models, independent of regimes.

Shapes: n rows, K (or k) treatments or classes, p features. Per-treatment arrays are (K, n).
A sparse block holds a high-cardinality categorical covariate or a sparse matrix of features.
"""
