"""Nuisance models (propensity score, censoring, Q-functions), AIPW scores and cross-fitting.

Shapes: n records, K treatments, p features. k is the number of options at a stage: K, or the length
of the longest candidate list. Arrays by treatment are (K, n). A `stage_index` counts from 0.
"""
