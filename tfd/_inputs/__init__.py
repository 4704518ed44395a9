"""From what a user passes as `inputs` to a list of shards."""
