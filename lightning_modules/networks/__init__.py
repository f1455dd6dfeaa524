"""Plain `nn.Module` networks, which never import Lightning."""
