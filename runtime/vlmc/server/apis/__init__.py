"""The APIs that the server speaks. Each is a translation to a chat request, and back."""
