"""The architectures, one package each. `registry` lists them."""
