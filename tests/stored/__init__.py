"""Data stored by each release, and tests that the current code reads all of it.

A folder `format-N` is made once, by `make.py` under the release that it is for, and never changed afterwards.
"""
