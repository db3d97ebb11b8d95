"""The model file: a fitted estimator with its regime, effects and report. See docs/regimes.md.

A *document* is a tree of dicts, lists, scalars and arrays. `archive` stores it in a file;
`regimes`, `reports`, `effects` and `outcome_models` convert between it and the objects; and
`migration` builds it from an old pickle. Every key is a string literal of the format, and must not
change when a class or a field is renamed.
"""
