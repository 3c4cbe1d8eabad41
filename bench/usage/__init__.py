"""How long usage reports take on a large ledger, and how much room it needs."""
