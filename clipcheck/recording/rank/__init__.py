"""The recorder, which runs inside each process of a user's job.

It only reads the job's tensors, issues no collective, and draws no random number. If it fails, it writes down why and
stands aside. Only `--start-from` and the measuring run write anything, namely the initial weights.
"""
