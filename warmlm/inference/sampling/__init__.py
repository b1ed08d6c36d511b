"""From logits to events: the sampler, the grammar mask and the stop detector."""
