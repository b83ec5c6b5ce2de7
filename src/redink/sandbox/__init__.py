"""Confined processes and the warm pool that serves them."""
