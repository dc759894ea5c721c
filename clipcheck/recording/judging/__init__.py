"""Judges recordings, with NumPy alone.

copies ── matching ── model ── snapshots ── steps ─┬─ alone ──────────────────────┬─ jobs
                                                   └─ comparable ── comparing ────┘
"""
