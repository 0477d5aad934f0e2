"""Every private torch name that pinproto uses, by feature."""
