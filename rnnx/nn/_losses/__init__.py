"""Losses, and the CRF."""
