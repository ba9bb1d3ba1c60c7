"""Starts or joins Ray, and places and supervises the actors."""
