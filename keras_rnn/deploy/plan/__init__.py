"""The plan says what each layer does along time. `streaming`, `freeze` and `export` all read it."""
