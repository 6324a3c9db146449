"""Parsers, each from text to a `Document`."""
