"""`python -m dynamo_mm.gpu_check`. It needs no Ray, network, weights or install."""
