"""Runs several NMS methods on the same candidates, tunes them, and says which is best."""
