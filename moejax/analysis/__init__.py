"""What a model does with a text: statistics of experts, comparisons, and their plots."""
