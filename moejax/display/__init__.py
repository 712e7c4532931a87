"""Tables, plots and HTML for results. They take plain arrays and strings, and know nothing of models."""
