"""Groups of related images, and their assignment to splits and folds."""
