"""The calibrated quantiser: it runs sample text through a model, and rounds each layer so as to keep its outputs."""
