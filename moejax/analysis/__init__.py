"""What a model does with a text: traces, statistics of experts, comparisons, and their plots."""
