"""The golden master: results of seeded fits and evaluations, compared bit for bit.

It uses only the documented API and imports nothing from the other tests, so it runs unchanged
against a released version and across refactorings.
"""
