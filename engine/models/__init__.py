"""One file for each architecture, which turns a header into a spec. None imports torch."""
