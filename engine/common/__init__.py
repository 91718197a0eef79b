"""What every layer needs: errors, paths, units, and files that are written safely."""
