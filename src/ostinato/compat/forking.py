"""What a forked child needs: no lock that another thread of its parent held, and no pool of threads that it lacks."""

import ctypes
import os
import threading

import torch

# In the order in which they may nest.
LOADING_LOCK = threading.Lock()  # of a back end
# A dispatch mode saves and restores process-wide flags, so those of two threads must not overlap.
DISPATCH_MODE_LOCK = threading.RLock()
COMPILING_LOCK = threading.Lock()  # for the CPU

OMP_PAUSE_SOFT = 1

if os.name == "posix":
    for lock in (COMPILING_LOCK, DISPATCH_MODE_LOCK, LOADING_LOCK):  # the last registered is taken first
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    # A library's symbols include those of the libraries that it needs, and so those of PyTorch's OpenMP.
    TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
    # A child would wait for ever for its parent's pool. Released, it starts afresh on both sides.
    if RELEASES_THREADS := hasattr(TORCH_LIBRARY, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: TORCH_LIBRARY.omp_pause_resource_all(OMP_PAUSE_SOFT))


def undo_openmp_binding() -> None:
    """With `OMP_PROC_BIND`, importing PyTorch binds this thread to one place, and a new program would inherit that."""
    if not (hasattr(os, "sched_setaffinity") and hasattr(TORCH_LIBRARY, "omp_get_num_places")):
        return
    processors: set[int] = set()
    for place in range(TORCH_LIBRARY.omp_get_num_places()):
        own = (ctypes.c_int * TORCH_LIBRARY.omp_get_place_num_procs(place))()
        TORCH_LIBRARY.omp_get_place_proc_ids(place, own)
        processors.update(own)
    if processors:
        os.sched_setaffinity(0, processors)
