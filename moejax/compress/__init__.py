"""Making models smaller: importance, the choice of types, and the queue that packs the weights."""
