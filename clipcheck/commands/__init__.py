"""The commands that run or judge a user's own job. Each returns its exit code."""
