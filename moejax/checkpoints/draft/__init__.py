"""The head for drafting tokens (MTP, or `nextn`). It goes from every format into every other."""
