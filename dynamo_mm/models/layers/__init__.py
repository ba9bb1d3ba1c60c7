"""The parts that decoders and towers are made of."""
