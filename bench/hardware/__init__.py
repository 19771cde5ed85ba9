"""Everything that a first run on a GPU should find out, in one command."""
