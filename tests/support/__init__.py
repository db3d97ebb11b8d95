"""Simulated inputs and assertions that several test modules share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
