"""The `fsdp` backend. Importing it registers its engines."""
