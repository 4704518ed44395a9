"""What the suites share: datasets, peers, timing, processes and results."""
