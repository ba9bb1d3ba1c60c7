"""From a file's pages to blocks, with a model where one is needed."""
