"""`convserve train image`."""
