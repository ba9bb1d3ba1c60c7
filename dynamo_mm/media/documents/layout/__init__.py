"""From a PDF's text layer to blocks in reading order. All of it runs in PDFium's process."""
