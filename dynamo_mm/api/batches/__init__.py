"""`/v1/batches`. The supervisor keeps each batch, and lends it to a frontend to run."""
