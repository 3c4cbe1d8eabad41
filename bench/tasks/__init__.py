"""Durable tasks beside other engines."""
