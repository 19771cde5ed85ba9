"""Changes to a program that hold for every back end."""
