"""One module for each subcommand, with a `run(args)` that raises if it fails."""
