"""What an artifact holds, and how it is found, checked and opened."""
