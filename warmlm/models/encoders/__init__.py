"""The steps around an embedder's or a reranker's forward pass: tokenising, pooling and scoring."""
