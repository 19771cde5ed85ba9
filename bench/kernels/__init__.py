"""Times transpose, concatenate and stack beside a plain copy and other libraries."""
