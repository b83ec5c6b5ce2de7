"""Checkers that turn an answer's text into a verdict."""
