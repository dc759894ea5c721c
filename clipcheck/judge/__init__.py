"""The judge: pure functions from what the ranks saw to a verdict. It needs no torch and no process group."""
