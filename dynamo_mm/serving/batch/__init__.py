"""What `dynamo-mm batch` and `/v1/batches` share: the lines, their order and their pace."""
