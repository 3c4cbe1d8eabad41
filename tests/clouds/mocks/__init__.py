"""Mock clouds, written from their SDKs, that reject what the real ones are known to reject."""
