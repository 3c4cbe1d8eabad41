"""What each release stored, and tests that today's code opens it whole.

A folder `format-N` is made once, by `make.py` under the release that it is for, and never changed afterwards.
"""
