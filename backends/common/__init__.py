"""What the adapters that run on torch share."""
