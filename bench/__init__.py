"""Benchmarks. Each module or package here is run by name: `bench/run NAME`."""
