"""Fuzz targets for the parsers. Run them with `python -m fuzz.parsers`.

Each target is a module with three functions:

- `generate_seeds(directory)` returns valid inputs, and writes any files that they refer to.
- `mutate_input(data, rng)` returns `data` with one structural mutation.
- `check_input(data, directory)` returns whether the parser accepted `data`. It raises if the parser
  failed with anything but a validation error, or returned a wrong result.
"""

TARGET_NAMES = "regime_file", "store", "study_file", "dates", "numbers", "lists", "delimited_text"
