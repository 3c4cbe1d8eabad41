"""Temporal integration. Requires the package's `temporal` extra.

`Tasks(..., temporal="host:7233")` runs durable tasks on Temporal. Use `failures` in your own activities.
"""

try:
    from ._failures import as_failure, failures
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("Temporal's SDK is missing; install tidegate[temporal]", name=missing.name) from missing

__all__ = ["as_failure", "failures"]
