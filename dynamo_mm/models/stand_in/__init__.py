"""What transformers' processors call in torchvision, which does not load beside every torch."""
