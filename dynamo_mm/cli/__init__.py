"""The `dynamo-mm` command."""
