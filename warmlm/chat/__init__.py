"""Messages into a prompt, and generated text into reasoning and content. No tensors."""
