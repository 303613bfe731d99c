"""MapReduce jobs as Luigi tasks: their outputs, their workdir and their runners."""
