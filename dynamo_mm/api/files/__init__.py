"""`/v1/files`: what a tenant has uploaded, and the results of its batches."""
