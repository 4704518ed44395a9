"""The HTML page of `tfd show`: what goes on it, how each value looks, and the layout."""
