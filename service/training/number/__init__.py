"""`convserve train number`."""
