"""From documents, scans and pictures to files of Markdown, blocks or chunks."""
