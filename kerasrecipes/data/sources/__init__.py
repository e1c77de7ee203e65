"""One file for each kind of source; each turns a recipe into a `Listing`."""
