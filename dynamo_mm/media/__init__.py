"""From a request's media parts to the tiles that workers encode."""
