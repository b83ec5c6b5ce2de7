"""Sampling on a vLLM server."""
