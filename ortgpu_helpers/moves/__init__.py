"""Transpose, concatenate and stack: their plans, and running those on each device."""
