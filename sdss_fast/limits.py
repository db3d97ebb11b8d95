"""Input size limits. Larger input is rejected, because it is almost surely a mistake."""

MAX_LABELS = 10_000  # distinct values in a treatment column
MAX_TREATMENTS = MAX_LABELS
MAX_CANDIDATES = MAX_LABELS  # length of one record's candidate list
MAX_CATALOGUE_SIZE = 1_000_000  # treatments with features
MAX_STAGES = 10_000  # stages in a long table
MAX_RULES = 200  # stages with stage-specific rules
MAX_LEVELS = 1_000_000  # levels of one categorical covariate
MAX_TABLE_ROWS = 2**26  # rows of an objective's lookup table: sparse features or category levels
MAX_TABLE_SIZE = 2**30  # total parameters in an objective's lookup tables
MAX_TREE_DEPTH = 8
MAX_SQL_TERMS = 50_000  # weights in a SQL expression, which engines search sequentially
MAX_COEFFICIENTS = 1000  # effect-modifier coefficients: features times treatments
