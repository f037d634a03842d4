"""OpenEnv servers as environments. It needs the extra `openenv`."""
