"""Models in which every token sees every other: for embeddings, and for generating by unmasking."""
