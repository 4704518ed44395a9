"""Seeded orders, their division among ranks, and resumable state. Private."""
