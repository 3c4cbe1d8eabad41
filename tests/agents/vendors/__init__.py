"""Mock vendors that reject what the real ones are known to reject."""
