"""Images and texts to input arrays, for training and serving alike."""
