"""What every job needs: showing text and figures, and saving where a user says."""
