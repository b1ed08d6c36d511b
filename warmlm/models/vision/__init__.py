"""Images. Only a model that reads them imports mlx-vlm and Pillow, which the `vision` extra installs."""
