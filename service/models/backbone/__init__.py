"""A pretrained timm network with a linear head, which classifies a photo."""
