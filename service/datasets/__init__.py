"""Readers for users' text tables and image directories. No module imports torch at load time."""
