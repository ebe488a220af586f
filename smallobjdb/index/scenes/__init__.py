"""Links between near-identical pictures. A scene is a connected set of them."""
