"""Scores, calibration and the decision to activate a version. Nothing here imports torch."""
