"""Runs across many implementations: released frameworks, their findings, and the catalogue of faults."""
