"""A seeded fuzzer that compares random loops with stock ORT. `__main__` says how to run it."""
