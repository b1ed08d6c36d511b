"""OpenAI's API, with the routes that other local servers have added to it."""
