"""Tidegate with Temporal. It needs the package's extra `temporal`.

`Tasks(..., temporal="host:7233")` runs durable tasks there. `failures` is for activities of the program's own.
"""

try:
    from ._failures import as_failure, failures
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("Temporal's SDK is missing; install tidegate[temporal]", name=missing.name) from missing

__all__ = ["as_failure", "failures"]
