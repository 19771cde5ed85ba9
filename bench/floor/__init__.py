"""Measures that no loop is slower, stalls longer or takes more memory than on stock ORT."""
