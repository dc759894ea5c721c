"""Joins what the ranks of a recorded job wrote into one model, and one step of it. Nothing is graded here.

tensors ── matching ── model ── snapshots ── steps
"""
