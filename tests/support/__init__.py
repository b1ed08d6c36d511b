"""What the tests share: tiny models, a scripted model, and servers to drive."""
