"""`dynamo-mm check gpu`. It needs no Ray, network, weights or install."""
