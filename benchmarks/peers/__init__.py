"""Peer servers for `benchmarks.compare`: convserve's weights and preprocessing on other stacks."""
