"""The Python API. Import its names from `dynamo_mm`."""
