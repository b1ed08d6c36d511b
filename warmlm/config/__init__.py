"""The options that a user can set, and the files that hold them: the config file, and saved variants."""
