"""`dsv2 serve`: OpenAI's API over HTTP."""

import ipaddress
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import INTERRUPTED, notice
from dsv2.errors import Error
from dsv2.server.limits import QUEUE

if TYPE_CHECKING:
    from dsv2.server.listener import Listener

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_KEY_VARIABLE = "DSV2_API_KEY"


def serve(
    model: options.Model = None,
    host: Annotated[str, Option("--host", help="The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 is any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option("--api-key", envvar=_KEY_VARIABLE, help="Clients must send this as their bearer token.")
    ] = None,
    name: Annotated[
        str | None, Option("--served-model-name", help="What clients call the model. Default: as --model does.")
    ] = None,
    max_queue: Annotated[int, Option("--max-queue", min=1, help="The most answers running or waiting.")] = QUEUE,
    max_batch: options.MaxBatch = None,
    max_context: Annotated[
        int | None, Option("--max-context", min=1, help="The most tokens in a prompt and its answer.")
    ] = None,
    step_tokens: Annotated[
        int | None, Option("--step-tokens", min=1, help="The most tokens in a prefill step.")
    ] = None,
    cache_tokens: Annotated[int | None, Option("--cache-tokens", min=1, help="The cache's size.")] = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    adapter: options.Adapter = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    flags = dict(locals())
    if api_key is None and _KEY_VARIABLE in os.environ:  # Typer takes an empty variable for one that is not set.
        raise Error(f"{_KEY_VARIABLE} is empty. Unset it to serve without a key.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise Error("--api-key is empty, or has a space at one end. Leave it out to serve without a key.")
    if hosts is not None and mesh is None:
        raise Error("--hosts needs --mesh, over the devices of all the hosts.")
    start(kernels, hosts)
    import jax

    from dsv2.cli.session import Session, refusing_together
    from dsv2.server.app import create_app, log
    from dsv2.server.listener import Listener, bind
    from dsv2.server.service import Service

    session = Session(flags)
    with refusing_together():
        bound = None if jax.process_index() else bind(host, port)
    if bound is None:
        session.load().warm_up(full_batch=True)
        for number in _SIGNALS:  # The first host lets its answers finish, and then tells the others.
            signal.signal(number, signal.SIG_IGN)
        return session.llm.follow()

    if api_key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        notice(f"There is no --api-key, so anyone who can reach {host} can use this model.")
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    service = Service(session.llm, name or session.name, max_queue)
    with Listener(create_app(service, api_key), bound) as listener:
        notice(f"Listening on {listener.url}. Loading and warming up.")
        session.load().warm_up(full_batch=True)
        session.report()
        with session.llm.lead():
            received = _stop_on_signals(listener)
            service.open()
            notice(f"Serving {service.name} at {listener.url}/v1")
            listener.wait()
    if received != [signal.SIGTERM]:
        sys.exit(INTERRUPTED if received else 2)


def _stop_on_signals(listener: "Listener") -> list[int]:
    """Gives a list to which the signal is added when it comes."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        listener.stop()
        notice("Stopping once the running answers have finished. A second signal stops at once.")

    for number in _SIGNALS:
        signal.signal(number, stop)
    return received
