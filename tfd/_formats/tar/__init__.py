"""Tar archives: their headers, and their members as samples."""
