"""Chooses workers, drives a request through its stages and moves it when a worker fails."""
