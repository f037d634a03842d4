"""The `external` backend: servers that the user runs."""
