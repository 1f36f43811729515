"""`convserve train text`."""
