"""Locate a glyph or a text line in an image."""
