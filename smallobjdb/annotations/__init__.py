"""Import of the annotations that a user has reviewed in an external tool."""
