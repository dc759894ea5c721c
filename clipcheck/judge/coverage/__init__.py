"""Finds what keeps a recorded job from being judged in full. None of it may pass for a green result."""
