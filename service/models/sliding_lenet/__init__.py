"""A fully convolutional LeNet, which reads a line of characters."""
