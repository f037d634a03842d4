"""The processes of a run: launch, roles, workers and weight sync."""
