"""From PDFs, scans and pictures to Markdown, page by page."""
