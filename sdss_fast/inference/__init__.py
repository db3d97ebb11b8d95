"""Accumulators, intervals and result formatting, independent of regimes."""
