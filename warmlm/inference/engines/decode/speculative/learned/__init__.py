"""The default drafter, which learns from the logits of the passes that run anyway. See docs/speculative.md."""
