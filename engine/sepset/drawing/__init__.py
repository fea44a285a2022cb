"""Graph layout and SVG rendering of a `Diagram`, and matplotlib plots of results."""
