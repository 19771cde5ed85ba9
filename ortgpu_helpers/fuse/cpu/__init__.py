"""The CPU back end: vector code for tiles of rows, built by the machine's C++ compiler."""
