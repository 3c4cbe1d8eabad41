"""Memory and CPU under load."""
