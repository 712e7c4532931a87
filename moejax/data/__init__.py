"""The one reader of data, for training, measuring and calibrating. It reads only as far as it is asked to."""
