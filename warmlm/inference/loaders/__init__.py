"""A loader builds one model's engine each time that it is needed. There is one for each kind of model."""
