"""Samplers and the episode driver."""
