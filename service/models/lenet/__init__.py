"""LeNet-5, which classifies a 32x32 image."""
