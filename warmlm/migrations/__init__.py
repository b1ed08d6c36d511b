"""All the code that reads an older stored format. Nothing else knows of one."""
