"""Plumbing that the packages share and that needs no torch. Each module here is public to them."""
