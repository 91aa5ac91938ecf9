"""Following the work into other libraries. None of them is imported unless the program has it."""
