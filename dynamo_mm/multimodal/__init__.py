"""Fetching, decoding and sampling of media."""
