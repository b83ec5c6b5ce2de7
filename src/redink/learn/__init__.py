"""Advantages, objectives and the training loop."""
