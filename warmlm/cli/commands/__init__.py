"""The commands of the command line, one to a module. Each imports the slow parts of warmlm only when it runs."""
