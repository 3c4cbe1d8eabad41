"""Every feature at two sizes."""
