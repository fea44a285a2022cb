"""Model classes, their conditionals and factors, and the array form to which they are lowered."""
