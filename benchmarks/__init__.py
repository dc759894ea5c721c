"""Each benchmark measures a ratio within one run. Start one with `python -m benchmarks.NAME`."""
