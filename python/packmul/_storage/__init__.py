"""What is behind a packed tensor: tiles and additions, views of them, and their products."""
