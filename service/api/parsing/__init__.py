"""Parses request bodies into validated options and items."""
