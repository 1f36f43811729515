"""The backends that run a network's forward pass."""
