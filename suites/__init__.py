"""The conformance tests. Each runs one family of cases, and requires every check to hold."""
