"""The worker process: runs the steps that arrive on the connection whose descriptor is its argument."""

import contextlib
import faulthandler
import logging
import sys
from multiprocessing.connection import Connection

from torch_tvm_backend.input_errors import InputError, summarize
from torch_tvm_backend.tools.bench.race import Race
from torch_tvm_backend.tools.bench.worker import StepFailed


def serve(connection: Connection) -> None:
    race = Race()
    while True:
        step, arguments = connection.recv()
        try:
            reply = getattr(race, step)(*arguments)
        except Exception as error:
            logging.exception("%s failed", step)
            if isinstance(error, InputError):
                reply = error
            else:
                cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
                reply = StepFailed(summarize(cause), worker_lost=not race.device_works())
        connection.send(reply)


def main() -> None:
    faulthandler.enable()
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("torch_tvm_backend").setLevel(logging.INFO)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
