"""The head for drafting tokens (MTP, or `nextn`). It is not run, but goes from every format into every other."""
