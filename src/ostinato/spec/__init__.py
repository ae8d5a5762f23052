"""What a network is, apart from its weights and from how it runs."""
