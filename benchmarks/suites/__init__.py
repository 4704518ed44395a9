"""One module for each suite. A module that defines `suite` is found by its name."""
