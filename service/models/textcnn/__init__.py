"""TextCNN, which classifies a token sequence."""
