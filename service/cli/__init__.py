"""The `convserve` command: flags and printing. torch is imported only by commands that use it."""
