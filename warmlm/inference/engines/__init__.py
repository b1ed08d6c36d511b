"""An engine serves one loaded model's jobs. `base.Engine` is all that the model manager knows of it."""
