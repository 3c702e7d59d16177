"""Vendor knowledge: host detection and the fault catalogue."""
