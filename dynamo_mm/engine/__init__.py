"""The engine: it schedules, runs and commits steps, whatever its worker's role."""
