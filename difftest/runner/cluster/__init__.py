"""Running cases on the nodes of a Ray cluster. Only `connection` imports Ray."""
