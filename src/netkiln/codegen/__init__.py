"""From a graph to C or CUDA: fusion, loop nests, the memory plan and the C writer."""
