"""Helpers that know nothing of datasets: argument checks, threads, fork, machine limits, progress."""
