"""The Triton and Gluon kernels, and the host code that launches them. Importing a submodule needs Triton."""
