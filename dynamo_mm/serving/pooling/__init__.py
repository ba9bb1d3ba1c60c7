"""From texts and media to vectors and scores, for models that pool."""
