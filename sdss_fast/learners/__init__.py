"""Policy learners, one module for each. `base.py` defines their common interface."""
