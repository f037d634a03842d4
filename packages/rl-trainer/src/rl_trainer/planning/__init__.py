"""Where each role runs, and what memory it needs. All of it is computed from settings; nothing is allocated."""
