"""The user's tools, environments and agents, as a host process loads and calls them. Nothing here imports torch."""
