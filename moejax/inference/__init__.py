"""Running a model: prefill, decoding, sampling, scoring and timing."""
