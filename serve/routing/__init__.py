"""Which replica gets a request: by model, by load, and by what its cache holds."""
