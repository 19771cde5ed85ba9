"""Analyses that read a program and report facts about it. They know no device."""
