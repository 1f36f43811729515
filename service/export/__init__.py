"""Converting a torch module to a stored version."""
