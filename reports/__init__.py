"""The results file and every view of it. Nothing here imports torch."""
