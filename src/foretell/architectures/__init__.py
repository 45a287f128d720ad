"""Each family of models as a description, which any back end can run."""
