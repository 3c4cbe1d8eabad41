"""Tidegate beside other gateways."""
