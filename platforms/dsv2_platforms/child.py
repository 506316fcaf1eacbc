"""The process that probes run in. It serves one after another, and leaves when its parent has gone quiet."""

import os
import pickle
import resource
import signal
from multiprocessing.connection import Connection

import jax

from dsv2_platforms.probe import run_probe

LAUNCHING = "launching"  # From here on, a death is the candidate's doing.
UNABLE = "unable"  # This process cannot open the device or import the candidate.


def serve(descriptor: int, platform: str, ordinal: int, idle_seconds: float) -> None:
    parent: Connection = Connection(descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
    if platform != "cpu":
        jax.config.update(f"jax_{platform}_visible_devices", str(ordinal))
    try:
        while parent.poll(idle_seconds):
            message, limit = parent.recv()
            signal.alarm(limit)  # Ends a hung kernel even if the parent is no longer there to do it.
            try:
                probe, device = pickle.loads(message), jax.local_devices()[0]
            except Exception as error:
                print(f"{type(error).__name__}: {error}", flush=True)
                parent.send(UNABLE)
                break
            parent.send(run_probe(probe, device, lambda: parent.send(LAUNCHING)))
            signal.alarm(0)
    except (EOFError, ConnectionError):
        pass
    os._exit(0)  # Tearing down a GPU client takes longer than most probes.
