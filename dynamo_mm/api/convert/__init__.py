"""`POST /v1/convert`: a document as Markdown, blocks or chunks."""
