"""The reference detector."""
