"""Which position comes when: seeded orders, and who reads which part. Private."""
