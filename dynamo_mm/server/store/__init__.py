"""What `/v1/responses` remembers between requests."""
