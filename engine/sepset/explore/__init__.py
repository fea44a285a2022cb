"""`sepset explore`: an interactive page for a model, and the local server that answers its queries."""
