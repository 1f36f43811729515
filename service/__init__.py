"""convserve: a REST inference service for convolutional classifiers."""
