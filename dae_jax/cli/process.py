"""Process-level setup: SIGINT handling, custom imports and multi-process initialization."""

import importlib.util
import ipaddress
import os
import pathlib
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable

from dae_jax.errors import DaeError, summarize_error

INTERRUPT_MESSAGE = "Interrupted. Run the same command to resume."
_GRACE_PERIOD_SECONDS = 3.0


def start_interrupt_watchdog() -> None:
    """Starts a thread that terminates the process `_GRACE_PERIOD_SECONDS` after SIGINT.

    Python cannot interrupt native code, such as the compiler. Exiting without cleanup is safe,
    because every file is written atomically.
    """
    read_socket, write_socket = socket.socketpair()
    write_socket.setblocking(False)
    signal.set_wakeup_fd(write_socket.fileno())

    def exit_after_interrupt() -> None:
        with read_socket, write_socket:
            while read_socket.recv(1)[0] != signal.SIGINT:
                pass
            time.sleep(_GRACE_PERIOD_SECONDS)
            try:
                os.write(2, f"\n{INTERRUPT_MESSAGE}\n".encode())
            finally:
                os._exit(130)

    threading.Thread(target=exit_after_interrupt, daemon=True).start()


def import_user_modules(names: Iterable[str]) -> None:
    """Imports the modules that --import lists, so that they can register components.

    The working directory is not added to `sys.path`, where its files could replace any optional
    dependency.

    Args:
        names: Paths that end in `.py`, or the names of importable modules.

    Raises:
        DaeError: If a file or a module does not exist.
    """
    for name in names:
        path = pathlib.Path(name).expanduser()
        if path.suffix == ".py" and path.is_file():
            # The prefix prevents a file such as `random.py` from replacing another module.
            spec = importlib.util.spec_from_file_location(f"dae_import_{path.stem}", path)
            assert spec is not None and spec.loader is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        elif path.suffix != ".py" and _is_importable(name):
            importlib.import_module(name)
        else:
            raise DaeError(
                f"--import={name} is neither a .py file nor an installed module: pass the file's "
                f"path, as in --import=path/to/{path.name.removesuffix('.py')}.py."
            )


def _is_importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Connects this process to the other processes of a distributed run.

    Under SLURM or Open MPI, and on Cloud TPUs, JAX detects the unspecified arguments.

    Args:
        coordinator: HOST:PORT of process 0, "auto" to detect it, or None for a single process.
        process_count: The number of processes, or None to detect it.
        process_id: The index of this process, or None to detect it.

    Raises:
        DaeError: If the arguments are inconsistent, or JAX fails to initialize.
    """
    if coordinator is None:
        if (process_count, process_id) != (None, None):
            raise DaeError("processes and process_id have no effect without coordinator: set it.")
        return
    import jax

    address = None if coordinator == "auto" else coordinator
    # The preemption service would intercept SIGTERM and keep the process running.
    jax.config.update("jax_enable_preemption_service", False)
    needs_detection = None in (address, process_count, process_id)
    uses_all_devices = _has_exclusive_devices() and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    try:
        jax.distributed.initialize(
            address,
            process_count,
            process_id,
            # If `local_device_ids` is None, JAX restricts an auto-detected process to the GPU of
            # its local rank. An empty list disables that restriction, so every local GPU stays
            # visible.
            local_device_ids=[] if uses_all_devices else None,
            cluster_detection_method=None if needs_detection else "deactivate",
            coordinator_bind_address=address and select_bind_address(address),
        )
    except (ValueError, RuntimeError) as error:
        raise DaeError(
            f"Cannot connect to the other processes ({summarize_error(error)}): outside SLURM, "
            "Open MPI and Cloud TPUs, set coordinator=HOST:PORT, processes and process_id."
        ) from None


def _has_exclusive_devices() -> bool:
    """Returns whether the launcher runs one process on each host, or binds GPUs to each process."""
    task_count = os.environ.get("SLURM_NTASKS")
    return (
        (task_count is not None and task_count == os.environ.get("SLURM_STEP_NUM_NODES"))
        or "SLURM_GPUS_PER_TASK" in os.environ
        or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    )


def select_bind_address(coordinator: str) -> str | None:
    """Selects the address on which the coordinator listens.

    Args:
        coordinator: The coordinator's address, as HOST:PORT.

    Returns:
        `coordinator`, or None to let JAX select the address. The result is None if
        $JAX_COORDINATOR_BIND_ADDRESS is set, in which case JAX uses that address. It is also None
        if a hostname other than localhost resolves to a loopback address, as on Debian. JAX then
        listens on every interface, so that other hosts can connect.

    Raises:
        DaeError: If `coordinator` is malformed, or its host does not resolve.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise DaeError(f"coordinator must be HOST:PORT or auto, not {coordinator!r}.")
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    try:
        addresses = {
            address_info[4][0] for address_info in socket.getaddrinfo(host.strip("[]"), None)
        }
    except socket.gaierror:
        raise DaeError(f"Cannot resolve host {host}: check coordinator.") from None
    is_explicit = host == "localhost" or host.strip("[]") in addresses
    is_loopback = any(ipaddress.ip_address(address).is_loopback for address in addresses)
    return coordinator if is_explicit or not is_loopback else None
