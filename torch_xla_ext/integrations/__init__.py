"""What xlax changes in other libraries, with one module or folder for each."""
