"""The user's tools and environments, as an agent loop calls them."""
