"""All that a kernel asks of a real GPU. Triton has no call for clusters, so those go to the CUDA driver."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources

from ostinato.compat.internals import current_stream
from ostinato.compat.threads import FreshThreads
from ostinato.errors import DoesNotFitError

_identities: dict[int, int] = {}  # of streams, by handle


class Loaded(NamedTuple):
    run: Callable[..., Any]  # (*grid, stream, *handles, *arguments)
    handles: tuple[Any, ...]
    resident_blocks: int
    compiled: Any


class Driver:
    """A test gives a `Device` its own."""

    stream = staticmethod(current_stream)

    def stream_identity(self, gpu: int) -> int:
        """Unlike its handle, this differs between contexts' default streams, and is never used again."""
        from cuda.bindings import driver

        handle = self.stream(gpu)
        if not torch.cuda.is_current_stream_capturing():  # asking would spoil a capture
            _identities[handle] = int(_checked(driver.cuStreamGetId(driver.CUstream(handle)))[0])
        return _identities.get(handle, handle)

    def prepare(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        """Put what `load` needs in Triton's cache. Any thread may do that."""
        with FreshThreads() as pool:
            pool.submit(build_launcher, kernel, arguments)
            kernel.compile(arguments)

    def loadable(self, kernel: Any, arguments: tuple[Any, ...]) -> Any:
        return kernel.compile(arguments)

    def load(self, kernel: Any, arguments: tuple[Any, ...]) -> Loaded:
        compiled, cluster = self.loadable(kernel, arguments), kernel.cluster
        try:
            run = compiled.run  # reading it loads the kernel
        except OutOfResources as error:
            raise DoesNotFitError(str(error)) from error
        resident_blocks = kernel.device.processors  # a kernel that loads fits once on every processor
        if cluster > 1:
            resident_blocks = cluster * resident_clusters(compiled, cluster, compiled.metadata.shared)
            if not resident_blocks:
                raise DoesNotFitError(f"the device cannot hold a cluster of {cluster} blocks")
            # Triton's own num_ctas changes what a program means; this leaves the kernel written for one block.
            shape = {"REQUIRED_CLUSTER_WIDTH": cluster, "REQUIRED_CLUSTER_HEIGHT": 1, "REQUIRED_CLUSTER_DEPTH": 1}
            _set_attributes(compiled, **shape)
        return Loaded(run, (compiled.function, compiled.packed_metadata, None, None, None), resident_blocks, compiled)


def build_launcher(kernel: Any, arguments: tuple[Any, ...]) -> None:
    """Triton 3.6 runs a C compiler for each signature, and caches the result before it reads the kernel's metadata."""
    with suppress(AttributeError):
        triton.runtime.driver.active.launcher_cls(kernel.source(arguments), None)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"the CUDA driver returned {result[0]!r}")
    return result[1:]


def _set_attributes(compiled: Any, **values: int) -> None:
    from cuda.bindings import driver

    for name, value in values.items():
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _checked(driver.cuFuncSetAttribute(driver.CUfunction(compiled.function), attribute, value))


def resident_clusters(compiled: Any, width: int, shared_bytes: int) -> int:
    """Ask the driver how many clusters of a loaded kernel it keeps on the device at once."""
    from cuda.bindings import driver

    _set_attributes(compiled, NON_PORTABLE_CLUSTER_SIZE_ALLOWED=1, MAX_DYNAMIC_SHARED_SIZE_BYTES=shared_bytes)
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = width, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = width, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * compiled.metadata.num_warps, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = [cluster], 1
    status, count = driver.cuOccupancyMaxActiveClusters(driver.CUfunction(compiled.function), config)
    return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else int(_checked((status, count))[0])
